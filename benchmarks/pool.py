"""`pool.map` against a loop, and the cost of a call."""

import time
from statistics import median

import torch

import hogwild
from benchmarks.measuring import heading, in_turns, ratio, row


def seconds_of(action, calls):
    times = []
    for _ in range(calls):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return median(times)


def run(data, repeats):
    torch.set_num_threads(1)
    repeats = 2 * repeats + 1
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
        for cost in (5e-3, 1e-3, 5e-4, 2.5e-4, 1e-4):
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
