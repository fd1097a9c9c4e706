"""The trees example against the same model without `@batched`, and batched by hand."""

import collections
import itertools
from statistics import mean, median

import torch
from torch.nn import functional as F

from benchmarks import baselines, workloads
from benchmarks.measuring import faster, fresh, heading, in_turns, ratio, row

STEPS = 30


def undecorated_loss(model, trees):
    """As a careful user writes it for a plain loop: a tree's words are looked up at once."""
    losses = []
    for tree in trees:
        nodes = list(F.dropout(model.embedding(torch.tensor(tree.words)), 0.3, model.training))
        for left, right in tree.phrases:
            parts = model.compose(torch.cat([nodes[left], nodes[right]]).tanh()).view(4, -1)
            nodes.append((parts[:3].sigmoid() * torch.stack([nodes[left], nodes[right], parts[3].tanh()])).sum(0))
        scores = model.classify(torch.stack(nodes).tanh())
        losses.append(F.cross_entropy(scores, torch.tensor(tree.labels), reduction="sum"))
    return torch.stack(losses).mean()


def hand_batched_loss(model, trees):
    """The nodes are numbered by depth, and each depth takes one gather and one matrix product."""
    levels, places = collections.defaultdict(list), {}
    for number, tree in enumerate(trees):
        depths = [0] * len(tree.words)
        depths += (1 + max(depths[left], depths[right]) for left, right in tree.phrases)
        for node, depth in enumerate(depths):
            levels[depth].append((number, node))
    words = torch.tensor([word for tree in trees for word in tree.words])
    vectors = F.dropout(model.embedding(words), 0.3, model.training)
    for depth in range(len(levels)):
        if depth:
            pairs = ((number, trees[number].phrases[node - len(trees[number].words)]) for number, node in levels[depth])
            rows = torch.tensor([places[number, child] for number, pair in pairs for child in pair])
            children = vectors.index_select(0, rows).view(len(rows) // 2, 2, -1)
            parts = model.compose(children.flatten(1).tanh()).view(len(children), 4, -1)
            new = (parts[:, :3].sigmoid() * torch.cat([children, parts[:, 3:].tanh()], 1)).sum(1)
            vectors = torch.cat([vectors, new])
        places.update(zip(levels[depth], itertools.count(len(places))))
    labels = torch.tensor([trees[number].labels[node] for number, node in places])
    return F.cross_entropy(model.classify(vectors.tanh()), labels, reduction="sum") / len(trees)


def undecorated(job):
    """A model with none of the example's methods, so that sync mode does not take it for a batched one."""
    return {**job, "model": lambda: torch.nn.ModuleDict(job["model"]().named_children()), "loss": undecorated_loss}


def tree_batches(job, rank=0, count=1):
    """The same trees in every contender; ranks split each batch of 25."""
    starts = itertools.cycle(range(0, len(job["data"]) - 25, 25))
    return (job["data"][start : start + 25][rank::count] for start in starts)


def serial(job, threads, steps=STEPS):
    model = job["model"]()
    optimizer = job["optimizer"](list(model.parameters()))
    return baselines.plain_loop(model, optimizer, job["loss"], tree_batches(job), steps, threads, warm_up=1)


def data_parallel(data):
    job = undecorated(workloads.example("trees", data))
    return baselines.data_parallel(job, lambda rank, count: tree_batches(job, rank, count), STEPS)[0]


def run(data, repeats):
    job = workloads.example("trees", data)
    plain = undecorated(job)
    contenders = {
        "undecorated, plain loop with 2 threads": lambda turn: serial(plain, 2),
        "undecorated, plain loop with 1 thread": lambda turn: serial(plain, 1),
        "undecorated, sync mode": lambda turn: workloads.rate(plain, steps=2 * STEPS, shuffle=False, mode="sync"),
        "undecorated, DistributedDataParallel": lambda turn: fresh(data_parallel, data, nodes=2),
        "`@batched`, plain loop with 1 thread": lambda turn: serial(job, 1, 150),
        "`@batched`, sync mode": lambda turn: workloads.rate(job, steps=200, mode="sync"),
        "`@batched`, shared mode": lambda turn: workloads.rate(job, epochs=1),
        "batched by hand, plain loop with 1 thread": lambda turn: serial({**job, "loss": hand_batched_loss}, 1, 150),
    }
    rates = in_turns(contenders, 2 * repeats - 1)
    base = faster(*list(rates.values())[:2])
    heading("batches of 25 trees", "trees/s", "times the faster undecorated loop")
    for name, values in rates.items():
        row(name, f"{median(values):,.0f}", "" if values is base else ratio(values, base))
    scores = []
    for loss, seeds in ((job["loss"], repeats), (undecorated_loss, 1)):
        models = (workloads.train(job, loss=loss, epochs=3, seed=seed).model for seed in range(seeds))
        scores.append(mean(workloads.score(job, model)["test_accuracy"] for model in models))
    print(
        f"\nTest accuracy after three epochs of shared mode: {scores[0]:.1%} with `@batched`, {scores[1]:.1%} without."
    )
