"""Draw the README's chart from docs/performance.md: `python -m tests.benchmarks.chart`."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"
WORKLOADS = [
    "`append`, 17 floats",
    "`append_batch` of 64, 17 floats",
    "`sample_batch(32)`, 17 floats",
    "`sample_batch(256)`, 17 floats",
    "prioritized sample + update of 32, 100,000 rows",
    "prioritized 4 appends + sample + update of 32, 4 floats",
    "prioritized sample + update of 256, 4 floats",
    "a step of 8 envs, linked",
    "3-step `sample_batch(256)`, 4 floats",
    "full windows of 64, batch of 16, streams=16",
    "hindsight `sample_batch(256)`, 1,000,000 rows",
    "PUCT search, 16 × 7 actions, one of 50 simulations",
    "PUCT search, 256 × 7 actions, one of 50 simulations",
    "PUCT search, 64 × 362 actions, one of 50 simulations",
    "memory a step, Atari stacks with `Frames`",
]
WIN, LOSS = "#2b6cb0", "#c53030"


def main():
    lines = (DOCS / "performance.md").read_text("utf-8").splitlines()
    table = {cells[0]: cells for cells in (line.strip("| ").split(" | ") for line in lines)}
    rows = [table[workload] for workload in reversed(WORKLOADS)]
    ratios = [float(row[3].strip("*×")) for row in rows]
    figure = Figure((10, 0.34 * len(rows) + 0.8), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [row[0].replace("`", "") for row in rows],
        [ratio - 1 for ratio in ratios],
        left=1,
        color=[WIN if ratio >= 1 else LOSS for ratio in ratios],
    )
    labels = [f"{row[3].strip('*')} {row[2].rpartition(' ')[0]}" for row in rows]
    axes.bar_label(bars, labels, padding=4)
    axes.axvline(1, color="#555", linewidth=1)
    axes.set_xscale("log")
    ticks = [1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8, 16]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlim(min(ratios) / 6, max(ratios) * 6)
    axes.set_xlabel("the best peer's time or memory over rlparts's; left of 1×, the peer wins")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "performance.png", dpi=110)


if __name__ == "__main__":
    main()
