"""Two nodes of one worker under torchrun, on loopback, against one node of two."""

import os
import time
from statistics import mean, median

from benchmarks import baselines, workloads
from benchmarks.measuring import column, fresh, heading, in_turns, ratio, row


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


def run(data, repeats):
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
