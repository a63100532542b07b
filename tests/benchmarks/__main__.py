"""Print the table in docs/performance.md: `python -m tests.benchmarks [word ...]`.

With words, only the benchmarks whose `module.function` name holds one of them run.
"""

import gc
import importlib
import os
import pkgutil
import sys
from pathlib import Path

from tests.benchmarks import harness


def main(words):
    os.environ["RL_LOGGING_LEVEL"] = "WARNING"  # TorchRL logs to standard output.
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.name.startswith("bench_"):
            importlib.import_module(f"tests.benchmarks.{module.name}")
    print(harness.HEADER)
    for name, rows in harness.BENCHMARKS.items():
        if not words or any(word in name for word in words):
            for row in rows():
                print(harness.format_row(row), flush=True)
            gc.collect()
    for peer, reason in harness.NOT_RUN.items():
        print(f"\nNot run: {peer} ({reason})")


if __name__ == "__main__":
    main(sys.argv[1:])
