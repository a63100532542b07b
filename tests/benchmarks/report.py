"""Make the table and the chart from docs/performance.csv: `python -m tests.benchmarks.report`."""

import csv
import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
DATA, PAGE = DOCS / "performance.csv", DOCS / "performance.md"
COLUMNS = "benchmark", "workload", "unit", "rlparts", "best peer", "its figure", "floor", "others"
WIN, LOSS = "#2b6cb0", "#c53030"

# By subject: what the page calls each of its rows, and that workload's name in the data.
SHOWN = {
    "Replay": {
        "append, 17 floats": "`append`, 17 floats",
        "append 64 rows": "`append_batch` of 64, 17 floats",
        "draw 32 rows": "`sample_batch(32)`, 17 floats",
        "draw 256 rows": "`sample_batch(256)`, 17 floats",
        "draw 256 rows of 376 floats": "`sample_batch(256)`, 376 floats",
        "prioritized draw and update of 32": "prioritized sample + update of 32, 4 floats",
        "the same, with 4 appends": "prioritized 4 appends + sample + update of 32, 4 floats",
        "prioritized draw and update of 256": "prioritized sample + update of 256, 4 floats",
    },
    "Episodes": {
        "append a step of 8 envs": "a step of 8 envs, linked",
        "that, and 256 3-step returns": "a step of 8 envs, linked + 3-step `sample_batch(256)`",
        "draw 32 3-step returns of Atari stacks": "3-step `sample_batch(32)`, Atari stacks",
        "draw 16 full windows of 64": "full windows of 64, batch of 16, streams=16",
        "draw 64 full windows of 64": "full windows of 64, batch of 64, streams=16",
        "draw 256 rows with hindsight": "hindsight `sample_batch(256)`, 1,000,000 rows",
        "memory of an Atari step": "memory a step, Atari stacks with `Frames`",
        "GAE of 2,048 steps of 8 envs": "`lambda_returns`, GAE of 2,048 steps × 8 envs",
    },
    "Integrations": {
        "SB3 adapter: 4 adds, draw 32": "SB3 adapter: 4 `add` and `sample(32)`, 17 floats",
        "record 8 envs": "`record`, a step of CartPole, 8 envs, SameStep, int64 actions",
        "append from 2 other processes": "Inbox, 2 writers, append, 17 floats",
        "draw 256 rows from 2 Ray shards": "Ray, 2 prioritized shards, sample, 256 × 17 floats",
    },
    "Search": {
        "root noise, 362 actions": "`explore`, 1 × 362 actions",
        "PUCT, 1 root of 7 actions": "PUCT search, 1 × 7 actions, one of 400 simulations",
        "the same, 16 leaves a call": (
            "PUCT search, 1 × 7 actions, one of 400 simulations, 16 leaves a call"
        ),
        "PUCT, 256 roots of 7 actions": "PUCT search, 256 × 7 actions, one of 400 simulations",
        "PUCT, 64 roots of 82 actions": "PUCT search, 64 × 82 actions, one of 400 simulations",
        "Gumbel, 256 roots of 7 actions": "Gumbel search, 256 × 7 actions, one of 400 simulations",
    },
}


def record_of(benchmark, row):
    """One line of the data file."""
    peers = [(name, f"{row.peers[name]:.4g}") for name in sorted(row.peers, key=row.peers.get)]
    floor = "" if row.floor is None else f"{row.floor:.4g}"
    best, others = peers[0] if peers else ("", ""), "; ".join(map(" ".join, peers[1:]))
    cells = benchmark, row.workload, row.unit, f"{row.ours:.4g}", *best, floor, others
    return dict(zip(COLUMNS, cells, strict=True))


def write_data(records):
    with DATA.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(records)


def shown_rows():
    """Yield the subject, label, record and ratio of each row that the data has a peer for."""
    with DATA.open(encoding="utf-8", newline="") as file:
        records = {each["workload"]: each for each in csv.DictReader(file) if each["best peer"]}
    for subject, workloads in SHOWN.items():
        for label, workload in workloads.items():
            if record := records.get(workload):
                yield subject, label, record, float(record["its figure"]) / float(record["rlparts"])


def figure(text):
    return f"{float(text):,.0f}" if float(text) >= 100 else f"{float(text):.3g}"


def table():
    lines, last = ["| | workload | rlparts | best peer | ratio |", "|---|---|--:|--:|--:|"], None
    for subject, label, record, ratio in shown_rows():
        ours = f"{figure(record['rlparts'])} {record['unit']}"
        peer = f"{record['best peer']} {figure(record['its figure'])}"
        shown = f"{ratio:.2f}×" if ratio >= 1 else f"**{ratio:.2f}×**"
        lines.append(f"| {subject * (subject != last)} | {label} | {ours} | {peer} | {shown} |")
        last = subject
    return "\n".join(lines) + "\n"


def draw_chart():
    from matplotlib.figure import Figure

    _, labels, records, ratios = zip(*shown_rows(), strict=True)
    chart = Figure((9, 0.27 * len(labels) + 0.7), layout="constrained")
    axes = chart.subplots()
    colors = [WIN if ratio >= 1 else LOSS for ratio in ratios]
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colors)
    peers = [re.split(r" \(|,", record["best peer"])[0] for record in records]
    axes.bar_label(bars, [f"{r:.2f}× {p}" for r, p in zip(ratios, peers, strict=True)], padding=4)
    axes.axvline(1, color="#555", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks([1 / 4, 1, 4, 16], ["¼×", "1×", "4×", "16×"])
    axes.minorticks_off()
    axes.set(xlim=(min(ratios) / 5, max(ratios) * 7), ylim=(len(labels) - 0.4, -0.6))
    axes.set_xlabel("the best peer's time or memory over ours; left of 1×, the peer wins")
    axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(DOCS / "images" / "performance.png", dpi=110)


def main():
    page = re.sub(r"^\| \| workload .*\n(\|.*\n)+", table(), PAGE.read_text("utf-8"), flags=re.M)
    PAGE.write_text(page, "utf-8")
    draw_chart()


if __name__ == "__main__":
    main()
