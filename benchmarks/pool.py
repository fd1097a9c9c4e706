"""Trees in sync and shared mode, and `pool.map`."""

import itertools
import time
from statistics import median

import torch

import hogwild
from benchmarks import baselines, workloads
from benchmarks.measuring import fresh, heading, in_turns, ratio, row

STEPS = 30


def tree_batches(job, rank=0, count=1):
    """The same trees in every contender; ranks split each batch of 25."""
    return (job["data"][start : start + 25][rank::count] for start in itertools.count(0, 25))


def trees_serial(job, threads):
    model = job["model"]()
    optimizer = job["optimizer"](list(model.parameters()))
    return baselines.plain_loop(model, optimizer, job["loss"], tree_batches(job), STEPS, threads, warm_up=1)


def trees_data_parallel(data):
    job = workloads.example("trees", data)
    return baselines.data_parallel(job, lambda rank, count: tree_batches(job, rank, count), STEPS)[0]


def seconds_of(action, calls):
    times = []
    for _ in range(calls):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return median(times)


def map_costs(repeats):
    layer, inputs = torch.nn.Linear(64, 64), torch.randn(32, 64, requires_grad=True)

    def forward_and_backward(mapper, depth):
        def item(vector):
            for _ in range(depth):
                vector = layer(vector).tanh()
            return vector

        return seconds_of(lambda: torch.stack(list(mapper(item, inputs))).sum().backward(), 5)

    with hogwild.Pool(layer, workers=2) as pool:
        layer_seconds = forward_and_backward(map, 100) / 100 / len(inputs)
        heading("32 items, each forward and backward in", "pool.map is faster than a loop by")
        for cost in (5e-3, 1e-3, 5e-4, 2e-4, 1e-4):
            depth = max(1, round(cost / layer_seconds))
            mappers = {"loop": map, "pool": pool.map}
            times = in_turns(
                {name: lambda turn, m=each, d=depth: forward_and_backward(m, d) for name, each in mappers.items()},
                repeats,
            )
            row(f"{median(times['loop']) / len(inputs) * 1000:.2f} ms", ratio(times["loop"], times["pool"]))
        pair = list(torch.randn(2, 64))
        calls = {
            "pool.map": lambda: pool.map(lambda vector: torch.neg(vector), pair),
            "pool.backward": lambda: pool.backward(lambda model, sample: model.bias.sum(), pair),
            "pool.gradients": lambda: pool.gradients(lambda model, sample: model.bias.sum(), dict(enumerate(pair))),
        }
        heading("two items that cost nothing", "ms a call")
        for name, times in in_turns(
            {name: lambda turn, c=call: seconds_of(c, 300) for name, call in calls.items()}, repeats
        ).items():
            row(name, f"{median(times) * 1000:.2f}")


def run(data, repeats):
    job = workloads.example("trees", data)
    contenders = {
        "serial loop, 2 threads": lambda turn: trees_serial(job, 2),
        "hogwild, sync": lambda turn: workloads.rate(job, steps=STEPS, shuffle=False, mode="sync"),
        "serial loop, 1 thread": lambda turn: trees_serial(job, 1),
        "hogwild, shared": lambda turn: workloads.rate(job, steps=STEPS, shuffle=False),
        "DistributedDataParallel, 2 processes": lambda turn: fresh(trees_data_parallel, data, nodes=2),
    }
    rates = in_turns(contenders, 2 * repeats - 1)
    serial = max(rates["serial loop, 1 thread"], rates["serial loop, 2 threads"], key=median)
    heading("batches of 25 trees", "trees/s", "against the faster serial loop")
    for name, values in rates.items():
        row(name, f"{median(values):.0f}", "" if values is serial else ratio(values, serial))
    torch.set_num_threads(1)
    map_costs(2 * repeats + 1)
