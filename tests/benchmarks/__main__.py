"""Measure the product: `python -m tests.benchmarks [word ...]`.

A whole run writes docs/performance.csv, and from that the table and the chart. With words, only the
benchmarks whose `module.function` name holds one of them run, and their rows are just printed.
"""

import gc
import importlib
import os
import pkgutil
import sys
from pathlib import Path

from tests.benchmarks import harness, report


def main(words):
    os.environ["RL_LOGGING_LEVEL"] = "WARNING"  # TorchRL logs to standard output.
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.name.startswith("bench_"):
            importlib.import_module(f"tests.benchmarks.{module.name}")
    records = []
    print(*report.COLUMNS, sep=" | ")
    for name, rows in harness.BENCHMARKS.items():
        if not words or any(word in name for word in words):
            for row in rows():
                records.append(report.record_of(name, row))
                print(*records[-1].values(), sep=" | ", flush=True)
            gc.collect()
    for peer, reason in harness.NOT_RUN.items():
        print(f"Not run: {peer} ({reason})")
    if not words:
        report.write_data(records)
        report.main()


if __name__ == "__main__":
    main(sys.argv[1:])
