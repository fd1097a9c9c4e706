"""A text classifier against fastText, and BPR against implicit, as whole processes on Debian's linux-source."""

import json
import tempfile
from pathlib import Path

from benchmarks.measuring import in_turns, peer_table, python
from benchmarks.races import linux

SEARCH = {
    "text_peer": [{"lr": rate} for rate in (0.1, 0.25, 0.5, 1.0)],
    "text_ours": [{"lr": rate} for rate in (0.05, 0.1, 0.25, 0.5)],
    "bpr_peer": [
        {"learning_rate": rate, "iterations": epochs} for rate in (0.002, 0.005, 0.01, 0.02) for epochs in (3, 6, 12)
    ],
    "bpr_ours": [
        {"draws": draws, "power": power, "epochs": epochs}
        for draws in (16, 32)
        for power in (0, 0.1, 0.2)
        for epochs in (4, 6)
    ],
}
RACES = {
    "text classifier, accuracy": {"fastText": ("text_peer", {"lr": 0.1}), "hogwild": ("text_ours", {"lr": 0.1})},
    "BPR, recall at 10": {
        "implicit, its best setting": ("bpr_peer", {"learning_rate": 0.005, "iterations": 12}),
        "implicit, nearly as good": ("bpr_peer", {"learning_rate": 0.01, "iterations": 6}),
        "hogwild": ("bpr_ours", {"draws": 32, "power": 0.1, "epochs": 4}),
    },
}


def whole_process(name, folder, settings, part):
    """From the files to the held-out score."""
    seconds, output = python(Path(__file__).with_name(f"{name}.py"), folder, json.dumps(settings), part)
    return {"seconds": seconds, "score": float(output.split()[-1])}


def search(folder, names=tuple(SEARCH)):
    for name in names:
        for settings in SEARCH[name]:
            print(name, settings, whole_process(name, folder, settings, "valid"), flush=True)


def race(folder, repeats):
    for title, scripts in RACES.items():
        contenders = {
            name: lambda turn, script=script, settings=settings: whole_process(script, folder, settings, "test")
            for name, (script, settings) in scripts.items()
        }
        peer_table(in_turns(contenders, repeats), title, "quality")


def run(data, repeats):
    with tempfile.TemporaryDirectory() as folder:
        linux.write(Path(folder))
        race(folder, repeats)
