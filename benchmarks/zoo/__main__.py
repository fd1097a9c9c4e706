"""python -m benchmarks.zoo --data DIR [JOB ...]: the zoo's table, and perhaps its chart."""

import argparse
from pathlib import Path

from benchmarks import zoo
from benchmarks.zoo import chart

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.zoo", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(zoo.JOBS)} (default: all)")
    parser.add_argument("--data", type=Path, required=True, help="a folder with mnist/, ml-latest-small/ and sst/")
    parser.add_argument("--jit", action="store_true", help="the plain loop under hogwild.jit, in place of train")
    parser.add_argument("--threads", type=int, default=1, help="for both sides (default: 1)")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the ratios into")
    options = parser.parse_args()
    results = zoo.table(options.data, "jit" if options.jit else "train", options.threads, options.jobs)
    if options.chart:
        chart.draw({name: result["ratio"] for name, result in results.items()}, options.chart)
    raise SystemExit(not all(result["is right"] for result in results.values()))
