"""A cold default run against the better of `compile="replay"` and `compile=False`, in training time."""

from statistics import median

from benchmarks import workloads
from benchmarks.measuring import fresh, heading, in_turns, ratio, row

CASES = {
    "MLP 20-64-64-2, 2 s": ("small_mlp", 40_000),
    "GRU on 25 lengths, 2 s": ("padded_gru", 600),
    "GRU on 25 lengths, 15 s": ("padded_gru", 10_000),
}


def seconds(name, steps, compile):
    return workloads.train(getattr(workloads, name)(), steps=steps, compile=compile).seconds


def run(data, repeats):
    heading("", "default, seconds", 'times `"replay"`', "times `False`")
    for title, (name, steps) in CASES.items():
        contenders = {
            setting: lambda turn, own=(name, steps, setting): fresh(seconds, *own)
            for setting in (None, "replay", False)
        }
        times = in_turns(contenders, repeats)
        row(title, f"{median(times[None]):.1f}", ratio(times["replay"], times[None]), ratio(times[False], times[None]))
