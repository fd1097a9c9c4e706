"""The training time of the replayed step against a plain loop."""

from statistics import mean, median

from benchmarks import baselines, workloads
from benchmarks.measuring import faster, heading, in_turns, ratio, row

REPLAY = {"compile": True}
CASES = {
    "MLP 20-64-64-2": (workloads.small_mlp, 1200, REPLAY),
    "the same with LayerNorm": (workloads.layer_norm, 900, REPLAY),
    "unrolled LSTM cell": (workloads.lstm_cell, 200, REPLAY),
    "MLP 784-128-64-10": (workloads.mlp, 500, REPLAY),
    "12 members of MLP 20-64-64-2": (workloads.small_mlp, 1200, {**REPLAY, "mode": "independent", "members": 12}),
    "16 members of MLP 784-128-64-10, default options": (workloads.mlp, 500, {"mode": "independent", "members": 16}),
}


def compare(name, job, steps, options, repeats):
    members = options.get("members", 1)
    contenders = {
        "loop 1": lambda turn: baselines.job_loop(job, steps, 1)[0],
        "loop 2": lambda turn: baselines.job_loop(job, steps, 2)[0],
        "ours": lambda turn: members * workloads.rate(job, seconds=6 if members > 1 else 3, **options),
    }
    rates = in_turns(contenders, repeats)
    accuracies = []
    for own in [options, {"tune": False}] if members == 1 else []:
        runs = (workloads.train(job, epochs=1, seed=seed, **own) for seed in range(repeats))
        accuracies.append(f"{mean(workloads.score(job, run.model)['accuracy'] for run in runs):.1%}")
    loop = faster(rates["loop 1"], rates["loop 2"])
    row(name, f"{median(rates['ours']):,.0f}", ratio(rates["ours"], loop), ", ".join(accuracies))


def run(data, repeats):
    heading("model", "samples/s", "times a plain loop", "accuracy, and eager")
    for name, (job, steps, options) in CASES.items():
        compare(name, job(data), steps, options, repeats)
