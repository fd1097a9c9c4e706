"""Takes turns between contenders, so that a noisy machine hits all alike, and prints medians."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean, median

REPOSITORY = Path(__file__).parents[1]


def in_turns(contenders, repeats):
    """`contender(round)` returns a number, or a dict of numbers."""
    results = {name: [] for name in contenders}
    for turn in range(repeats):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            results[name].append(contenders[name](turn))
    return results


def ratio(numerators, denominators):
    """The median of each round's ratio, and their range."""
    ratios = [top / bottom for top, bottom in zip(numerators, denominators, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def faster(*rates):
    """The rounds of the contender with the highest median."""
    return max(rates, key=median)


def column(results, key):
    return [result[key] for result in results]


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|", flush=True)


def rates_table(rates, ours, unit="samples/s"):
    heading("", unit, "hogwild's speed-up over it")
    for name, values in rates.items():
        row(name, f"{median(values):,.0f}", "" if name == ours else ratio(rates[ours], values))


def peer_table(results, title, quality):
    """The first contender is the peer. Each result has `seconds` and `score`."""
    heading(title, "seconds", "times as fast", quality)
    peer = next(iter(results.values()))
    for name, runs in results.items():
        seconds, scores = column(runs, "seconds"), column(runs, "score")
        speed_up = "" if runs is peer else ratio(column(peer, "seconds"), seconds)
        row(name, f"{median(seconds):.3g}", speed_up, f"{mean(scores):.3f} ({min(scores):.3f} to {max(scores):.3f})")


def python(*arguments, env=None, cwd=REPOSITORY):
    """The seconds that a fresh interpreter took, and its output."""
    started = time.monotonic()
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env={**os.environ, **(env or {})}, text=True, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stdout}\n{done.stderr}")
    return time.monotonic() - started, done.stdout


def fresh(function, *arguments, nodes=0):
    """Call a benchmark's function in a fresh interpreter, or on `nodes` nodes under torchrun."""
    torchrun = ["benchmarks/loopback_torchrun.py", "--nproc-per-node", nodes] if nodes else []
    call = [function.__module__, function.__name__, json.dumps(arguments, default=str)]
    return json.loads(python(*torchrun, "-m", "benchmarks.call", *call)[1].splitlines()[-1])
