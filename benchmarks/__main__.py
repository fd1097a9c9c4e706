"""python -m benchmarks --data DIR [PART ...]: prints the tables of docs/. Run nothing else meanwhile."""

import argparse
import importlib
import platform
from pathlib import Path

import torch

from hogwild.runtime.process.cpus import available_cpus
from hogwild.runtime.process.launcher import fork_server
from hogwild.worker import WORKER_MODULES

PARTS = [
    *("first_run", "zoo", "jitted", "large", "replayed", "command", "throughput", "release", "ensemble", "loading"),
    *("estimators", "word2vec", "races", "ranking", "sparse", "trees", "pool", "a3c", "nodes", "hosts", "many_workers"),
    "starting",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--data", type=Path, required=True, help="a folder with mnist/, ml-latest-small/ and sst/")
    parser.add_argument("--repeats", type=int, default=3, help="runs behind each median (default: 3)")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is named {unknown.pop()}; choose from {', '.join(PARTS)}")
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {available_cpus()} CPUs", flush=True)
    with fork_server(1, WORKER_MODULES):  # figures that include start-up are taken in fresh processes
        for part in options.parts or PARTS:
            print(f"\n## {part}\n", flush=True)
            importlib.import_module(f"benchmarks.{part}").run(options.data.absolute(), options.repeats)
