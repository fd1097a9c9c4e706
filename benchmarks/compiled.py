"""The compiled step against plain loops, `torch.compile` and JAX, once all have compiled."""

import importlib.util
import itertools
import time
from statistics import mean, median

import numpy as np
import torch

from benchmarks import baselines, peers, workloads
from benchmarks.measuring import faster, heading, in_turns, ratio, row

MODELS = {
    "MLP 20-64-64-2": (workloads.small_mlp, 1500),
    "MLP 784-128-64-10": (workloads.mlp, 600),
    "tabular net": (workloads.tabular, 800),
    "small GRU": (workloads.gru, 300),
}


def full_batches(job):
    return (batch for batch in baselines.batches(job["data"], 64) if len(batch[0]) == 64)


def torch_compile_loop(job, steps):
    """Model, loss and optimizer are compiled, each for one thread and for two."""
    model = job["model"]()
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.step = torch.compile(optimizer.step)
    loss = torch.compile(lambda net, batch: job["loss"](net(batch[0]), batch[1]), dynamic=False)
    return lambda threads: baselines.plain_loop(model, optimizer, loss, full_batches(job), steps, threads)


def jax_loop(job, steps):
    import jax
    import jax.numpy as jnp

    x, y = jnp.asarray(job["data"][0].flatten(1).numpy()), jnp.asarray(job["data"][1].numpy())
    layers = [each for each in job["model"]() if isinstance(each, torch.nn.Linear)]

    compiled = peers.jax_step()

    def rate(turn):
        params = [tuple(jnp.array(each.detach().t().numpy()) for each in (own.weight, own.bias)) for own in layers]
        zeros = [jax.tree.map(jnp.zeros_like, params) for _ in range(2)]
        order = np.random.default_rng(turn).permutation(len(x))[: len(x) // 64 * 64].astype(np.int32).reshape(-1, 64)
        state = jax.block_until_ready(compiled((params, *zeros, jnp.zeros(())), x, y, order[0]))
        started = time.monotonic()
        for rows in itertools.islice(itertools.cycle(order), steps):
            state = compiled(state, x, y, rows)
        jax.block_until_ready(state)
        return 64 * steps / (time.monotonic() - started)

    return rate


def compare(name, job, steps, repeats):
    expert = torch_compile_loop(job, steps)
    contenders = {
        "loop 1": lambda turn: baselines.job_loop(job, steps, 1)[0],
        "loop 2": lambda turn: baselines.job_loop(job, steps, 2)[0],
        "ours": lambda turn: workloads.rate(job, compile=True, seconds=2),
        "default": lambda turn: workloads.rate(job, seconds=2),
        "expert 1": lambda turn: expert(1),
        "expert 2": lambda turn: expert(2),
    }
    if name.startswith("MLP") and importlib.util.find_spec("jax"):
        contenders["JAX"] = jax_loop(job, 3 * steps)
    rates = in_turns(contenders, 2 * repeats - 1)
    ours, accuracies = rates["ours"], []
    for compiled in (True, False):
        runs = (workloads.train(job, compile=compiled, epochs=2, seed=seed) for seed in range(repeats))
        accuracies.append(f"{mean(workloads.score(job, each.model)['accuracy'] for each in runs):.1%}")
    row(
        name,
        f"{median(ours):,.0f}",
        ratio(ours, faster(rates["loop 1"], rates["loop 2"])),
        ratio(ours, faster(rates["expert 1"], rates["expert 2"])),
        ratio(ours, rates["JAX"]) if "JAX" in rates else "",
        ratio(rates["default"], rates["JAX"]) if "JAX" in rates else "",
        ", ".join(accuracies),
    )


def run(data, repeats):
    heading(
        "model",
        "samples/s",
        "times a plain loop",
        "times `torch.compile`",
        "times JAX",
        "default, times JAX",
        "accuracy, and eager",
    )
    for name, (job, steps) in MODELS.items():
        torch.compiler.reset()
        compare(name, job(data), steps, repeats)
