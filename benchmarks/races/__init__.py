"""A text classifier against fastText, and BPR against implicit, as whole processes on Debian's linux-source."""

import json
import tempfile
from pathlib import Path
from statistics import mean, median

from benchmarks.measuring import column, heading, in_turns, python, ratio, row
from benchmarks.races import linux

RACES = {"text": ("fastText", "accuracy"), "bpr": ("implicit", "recall at 10")}
SEARCH = {
    "text_peer": [{"lr": rate} for rate in (0.05, 0.1, 0.25, 0.5)],
    "text_ours": [{"lr": rate} for rate in (0.05, 0.1, 0.25, 0.5)],
    "bpr_peer": [{"learning_rate": rate, "iterations": epochs} for rate in (0.01, 0.05) for epochs in (10, 20, 100)],
    "bpr_ours": [{"lr": rate, "epochs": epochs} for rate in (0.05, 0.1, 0.3) for epochs in (5, 20)],
}
BEST = {
    "text_peer": {"lr": 0.5},
    "text_ours": {"lr": 0.25},
    "bpr_peer": {"learning_rate": 0.01, "iterations": 20},
    "bpr_ours": {"lr": 0.05, "epochs": 20},
}


def whole_process(name, folder, settings):
    """From the files to the held-out score."""
    seconds, output = python(Path(__file__).with_name(f"{name}.py"), folder, json.dumps(settings))
    return {"seconds": seconds, "score": float(output.split()[-1])}


def search(folder, names=tuple(SEARCH)):
    """On other files than the race has."""
    for name in names:
        for settings in SEARCH[name]:
            print(name, settings, whole_process(name, Path(folder, "search"), settings), flush=True)


def race(folder, repeats):
    heading("whole process", "seconds", "times as fast", "quality")
    for work, (peer, quality) in RACES.items():
        names = {peer: f"{work}_peer", "hogwild": f"{work}_ours"}
        contenders = {
            title: lambda turn, name=name: whole_process(name, Path(folder, "race"), BEST[name])
            for title, name in names.items()
        }
        results = in_turns(contenders, repeats)
        for title, runs in results.items():
            seconds = column(runs, "seconds")
            speed_up = "" if title == peer else ratio(column(results[peer], "seconds"), seconds)
            row(f"{work}, {title}", f"{median(seconds):.1f}", speed_up, f"{quality} {mean(column(runs, 'score')):.3f}")


def run(data, repeats):
    with tempfile.TemporaryDirectory() as folder:
        linux.write(Path(folder))
        race(folder, repeats)
