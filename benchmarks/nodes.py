"""Two nodes of one worker under torchrun, on loopback, against one node of two."""

import os
import time
from statistics import mean, median
from unittest.mock import patch

import torch

from benchmarks import baselines, word2vec, workloads
from benchmarks.measuring import column, fresh, heading, in_turns, peer_table, ratio, row
from hogwild.distributed.averaging import Averager


class Slowed:
    """A step hook that waits twice as long as the step has worked."""

    def __init__(self):
        self.resumed = None

    def __call__(self, *_):
        if self.resumed is not None:
            time.sleep(2 * (time.thread_time() - self.resumed))
        self.resumed = time.thread_time()


def mnist(data, slow):
    job = workloads.cnn(data)

    def optimizer(params):
        built = job["optimizer"](params)
        built.register_step_post_hook(Slowed())
        return built

    return {**job, "optimizer": optimizer} if slow and os.environ["RANK"] == "1" else job


def with_hogwild(data, workers, slow, seed):
    job = mnist(data, slow)
    result = workloads.train(job, workers=workers, epochs=2, seed=seed)
    return {"rate": result.samples / result.seconds, **workloads.score(job, result.model)}


def with_data_parallel(data, slow, seed, steps):
    job = mnist(data, slow)
    rate, model = baselines.data_parallel(
        job, lambda rank, count: baselines.batches(job["data"], 64, seed, rank, count), steps, seed
    )
    return {"rate": rate, **workloads.score(job, model)}


def ratings(data, workers, seed):
    job = workloads.example("ratings", data)
    return workloads.score(job, workloads.train(job, workers=workers, epochs=job["epochs"], seed=seed).model)["rmse"]


def large_table(data, workers, seed):
    """The ratings example twice over, with its users and films spread over two million rows, 1% of which they touch."""
    job, spread, sent = workloads.example("ratings", data), 1_000_000, []
    small = job["model"]()
    steps = [spread // each.num_embeddings for each in (small.user_factors, small.item_factors)]
    users, items, stars = job["data"]
    all_reduce, merge = torch.distributed.all_reduce, Averager.merge

    def counting(tensor, **options):
        if sent:
            sent[-1] += tensor.nbytes
        return all_reduce(tensor, **options)

    large = workloads.larger_factorisation(job, spread)
    rows = [torch.cat([ids * step, ids * step + step // 2]) for ids, step in zip((users, items), steps, strict=True)]
    own = {"model": large, "data": (*rows, stars.repeat(2)), "batch_size": 256}
    merging = patch.object(Averager, "merge", lambda *args, **options: sent.append(0) or merge(*args, **options))
    with patch("torch.distributed.all_reduce", counting), merging:
        result = workloads.train(job | own, workers=workers, epochs=60, seed=seed, compile=False)
    rmse = job["evaluate"](lambda users, items: large(users * steps[0], items * steps[1]).detach())["rmse"]
    return {"rate": result.samples / result.seconds, "rmse": rmse, "bytes": max(sent, default=0)}


def word_vectors(workers, path, seed):
    result = workloads.train(word2vec.job(path), workers=workers, epochs=word2vec.EPOCHS, seed=seed)
    return {"seconds": result.seconds, "score": word2vec.score(result.model)["WordSim-353"]}


def sparse_models(data, repeats):
    contenders = {
        "2 nodes of 1 worker": lambda turn: fresh(large_table, data, 1, turn, nodes=2),
        "1 node of 2 workers": lambda turn: fresh(large_table, data, 2, turn),
    }
    results = in_turns(contenders, repeats)
    heading("2 million rows of 100", "ratings/s", "against 1 node", "RMSE", "most bytes an averaging")
    for name, runs in results.items():
        rates, base = column(runs, "rate"), column(results["1 node of 2 workers"], "rate")
        row(
            name,
            f"{median(rates):,.0f}",
            ratio(rates, base),
            f"{mean(column(runs, 'rmse')):.3f}",
            f"{max(column(runs, 'bytes')):,}",
        )
    if word2vec.DICTIONARY.exists():
        contenders = {
            "1 node of 2 workers": lambda turn: fresh(word_vectors, 2, word2vec.text(), turn),
            "2 nodes of 1 worker": lambda turn: fresh(word_vectors, 1, word2vec.text(), turn, nodes=2),
        }
        peer_table(in_turns(contenders, repeats), "word2vec", "WordSim-353")


def run(data, repeats):
    sparse_models(data, repeats)
    contenders = {
        "2 nodes of 1 worker": lambda turn: fresh(with_hogwild, data, 1, False, turn, nodes=2),
        "1 node of 2 workers": lambda turn: with_hogwild(data, 2, False, turn),
        "2 nodes, one slowed threefold": lambda turn: fresh(with_hogwild, data, 1, True, turn, nodes=2),
        "DistributedDataParallel": lambda turn: fresh(with_data_parallel, data, False, turn, 938, nodes=2),
        # Its result does not depend on its speed, so a short run is enough.
        "DistributedDataParallel, one slowed": lambda turn: fresh(with_data_parallel, data, True, turn, 100, nodes=2),
    }
    results = in_turns(contenders, repeats)
    heading("MNIST, CNN, 2 epochs", "samples/s", "against 1 node", "test accuracy")
    for name, runs in results.items():
        rates = column(runs, "rate")
        accuracy = "as above" if name.endswith("one slowed") else f"{mean(column(runs, 'accuracy')):.2%}"
        row(name, f"{median(rates):,.0f}", ratio(rates, column(results["1 node of 2 workers"], "rate")), accuracy)
    errors = [fresh(ratings, data, 1, turn, nodes=2) for turn in range(repeats)]
    alone = [ratings(data, 2, turn) for turn in range(repeats)]
    print(f"\nThe ratings example's RMSE: {median(errors):.3f} on 2 nodes, {median(alone):.3f} on one.")
