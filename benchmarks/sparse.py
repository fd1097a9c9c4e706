"""Matrix factorisation against stock sparse Adagrad and Surprise's SVD, and on large tables."""

import importlib.util
import os
import tempfile
import threading
import time
from statistics import median

import psutil
import torch

from benchmarks import baselines, workloads
from benchmarks.measuring import column, fresh, heading, in_turns, python, rates_table, ratio, row
from hogwild.cli.scale import memory_of

TARGET = 0.860


def penalised_error(model, batch):
    """Stock Adagrad refuses weight decay on sparse gradients, so a plain loop that regularises does it here."""
    users, items, stars = batch
    tastes, traits = model.user_factors(users), model.item_factors(items)
    biases = (model.user_bias(users) + model.item_bias(items)).squeeze(1)
    error = torch.nn.functional.mse_loss((tastes * traits).sum(1) + biases + model.mean, stars)
    return error + 0.1 * (tastes.square().sum() + traits.square().sum()) / len(stars)


def our_time_to_target(job, seed):
    """Of the shortest whole run that ends at the target, in steps of a quarter of an epoch."""
    for steps in range(10, 400, 10):
        result = workloads.train(job, steps=steps, seed=seed)
        if workloads.score(job, result.model)["rmse"] <= TARGET:
            return {"seconds": result.seconds, "epochs": result.samples / len(job["data"][0])}
    raise RuntimeError(f"the target of {TARGET} was not reached")


def surprise_time_to_target(job, seed):
    """The same for the tuned SVD, in whole epochs, on the same split and scored by the same function."""
    from surprise import SVD, Dataset, Reader

    ratings = [(*rating, None) for rating in zip(*(column.tolist() for column in job["data"]), strict=True)]
    trainset = Dataset(Reader(rating_scale=(0.5, 5))).construct_trainset(ratings)

    def fit(epochs):
        svd, started = SVD(n_epochs=epochs, lr_all=0.02, reg_all=0.1, random_state=seed), time.monotonic()
        svd.fit(trainset)
        seconds = time.monotonic() - started

        def predict(users, items):
            return torch.tensor([svd.predict(*pair).est for pair in zip(users.tolist(), items.tolist(), strict=True)])

        return {"seconds": seconds, "epochs": epochs, **job["evaluate"](predict)}

    return next(result for result in map(fit, range(6, 60)) if result["rmse"] <= TARGET)


def generated(job, rows):
    """Both tables have half of the rows, and a batch names rows from all over them."""
    data = torch.randint(rows // 2, (2_000_000,)), torch.randint(rows // 2, (2_000_000,)), torch.rand(2_000_000) * 5
    return {**job, "data": data, "model": workloads.larger_factorisation(job, rows // 2)}


def peak_memory(data, workers, evaluated):
    """The peak PSS of a run that saves, less that of the same run with a tiny table, in tables."""
    peaks = []
    for rows in (1000, 2_000_000):
        job, samples, done = generated(workloads.example("ratings", data), rows), [], threading.Event()

        def watch(samples=samples, done=done):
            while not done.wait(0.1):
                samples.append(memory_of([os.getpid(), *(each.pid for each in psutil.Process().children(True))]))

        watcher = threading.Thread(target=watch)
        watcher.start()
        with tempfile.TemporaryDirectory() as folder:
            workloads.train(
                job, workers=workers, epochs=1, run_dir=folder, evaluate=(lambda model: {}) if evaluated else None
            )
        done.set()
        watcher.join()
        peaks.append(max(samples))
    return (peaks[1] - peaks[0]) / sum(parameter.nbytes for parameter in job["model"].parameters())


def run(data, repeats):
    job = workloads.example("ratings", data)
    torch.sparse.check_sparse_tensor_invariants.disable()

    def stock(threads, loss=job["loss"]):
        loop = {**job, "loss": loss}
        return baselines.job_loop(loop, 120, threads, optimizer=lambda params: torch.optim.Adagrad(params, 0.05))[0]

    contenders = {
        "stock sparse Adagrad, 1 thread": lambda turn: stock(1),
        "stock sparse Adagrad, 2 threads": lambda turn: stock(2),
        "the same with the L2 penalty in its loss": lambda turn: stock(2, penalised_error),
        "hogwild, 2 workers": lambda turn: workloads.rate(job, seconds=0.8),
        "hogwild, 1 worker": lambda turn: workloads.rate(job, seconds=0.8, workers=1),
    }
    rates_table(in_turns(contenders, 4 * repeats - 1), "hogwild, 2 workers", "ratings/s")

    contenders = {"hogwild, 2 workers": lambda turn: our_time_to_target(job, turn)}
    if importlib.util.find_spec("surprise"):
        contenders["Surprise's tuned SVD"] = lambda turn: surprise_time_to_target(job, turn)
    results = in_turns(contenders, repeats)
    heading(f"training to an RMSE of {TARGET:.3f}", "epochs", "seconds", "hogwild is faster by")
    for name, runs in results.items():
        faster = ratio(column(runs, "seconds"), column(results["hogwild, 2 workers"], "seconds"))
        row(
            name,
            f"{median(column(runs, 'epochs')):.1f}",
            f"{median(column(runs, 'seconds')):.3f}",
            faster * ("SVD" in name),
        )
    command = ["-m", "hogwild", "train", "examples/ratings", "--data-dir", data / "ml-latest-small", "--workers", 2]
    runs = [python(*command, "--no-run-dir", "--seed", turn) for turn in range(repeats)]
    errors = [float(output.split()[-1]) for _, output in runs]
    print(f"\nThe whole command, 10 epochs: {median(seconds for seconds, _ in runs):.1f} s, RMSE {median(errors):.3f}.")

    tables = {rows: generated(job, rows) for rows in (20_000, 200_000, 2_000_000)}
    rates = in_turns(
        {rows: lambda turn, j=each: workloads.rate(j, seconds=0.8) for rows, each in tables.items()}, 3 * repeats - 2
    )
    heading("rows", "ratings/s", "time a step, against a tenth of the rows")
    for rows, values in rates.items():
        row(f"{rows:,}", f"{median(values):,.0f}", ratio(rates[rows // 10], values) if rows // 10 in rates else "")
    del tables
    heading("2 million rows (771 MB), with a checkpoint", "peak memory, in tables")
    for workers, evaluated in ((2, False), (4, False), (2, True)):
        row(
            f"{workers} workers{' and an evaluator' * evaluated}", f"{fresh(peak_memory, data, workers, evaluated):.2f}"
        )
