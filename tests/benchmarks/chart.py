"""Draw the README's chart from docs/performance.md: `python -m tests.benchmarks.chart`."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"
WORKLOADS = [
    "`append`, 17 floats",
    "`append_batch` of 64, 17 floats",
    "`sample_batch(32)`, 17 floats",
    "`sample_batch(256)`, 17 floats",
    "prioritized `append`, 4 floats",
    "prioritized sample + update of 32, 4 floats",
    "prioritized sample + update of 256, 4 floats",
    "3-step `sample_batch(256)`, 4 floats",
    "`Sequences(64)`, batch of 32, streams=8",
    "hindsight `sample_batch(256)`, 1,000,000 rows",
    "`explore`, 1 × 362 actions",
    "memory a step, Atari stacks with `Frames`",
]


def main():
    lines = (DOCS / "performance.md").read_text("utf-8").splitlines()
    table = {cells[0]: cells for cells in (line.strip("| ").split(" | ") for line in lines)}
    rows = [table[workload] for workload in reversed(WORKLOADS)]
    figure = Figure((9, 4.5), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [row[0].replace("`", "") for row in rows],
        [float(row[3].strip("*×")) for row in rows],
        color=["#2f855a" if row[0].startswith("memory") else "#2b6cb0" for row in rows],
    )
    labels = [f"{row[3].strip('*')} {row[2].rpartition(' ')[0]}" for row in rows]
    axes.bar_label(bars, labels, padding=4)
    axes.axvline(1, color="#555", linewidth=1, linestyle=":")
    axes.set_xlabel("times faster (blue) or smaller (green) than the best peer; 1 is level")
    axes.margins(x=0.22)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "performance.png", dpi=110)


if __name__ == "__main__":
    main()
