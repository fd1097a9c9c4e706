"""Accuracy with many workers. A sleep before each update gives real processes the staleness of as many cores."""

import time
from statistics import mean

import torch

import hogwild
from benchmarks import baselines, workloads
from benchmarks.measuring import REPOSITORY, heading, in_turns, ratio, row

COUNTS = (4, 8, 16, 64)
EPOCHS = 4
OPTIMIZERS = {
    "SGD 0.02, momentum 0.9": lambda params: torch.optim.SGD(params, 0.02, 0.9),
    "Adam 1e-3": torch.optim.Adam,
}
METHODS = ("serial", "synchronous averaging", "textbook Hogwild", "hogwild")


def emulated(job, build, workers, stabilize, seed):
    def optimizer(params):
        built = build(params)
        built.register_step_pre_hook(lambda *_: time.sleep(0.0015 * workers))
        return built

    try:
        result = workloads.train(
            job, optimizer=optimizer, workers=workers, stabilize=stabilize, epochs=EPOCHS, seed=seed
        )
    except hogwild.WorkerError as error:
        if "FloatingPointError" not in str(error):
            raise
        return 0.1  # it diverged to NaN, which is no better than chance
    return workloads.score(job, result.model)["accuracy"]


def synchronous(job, build, workers, seed):
    """Averaging the gradients of as many batches is one batch as large as all of them."""
    job = {**job, "batch_size": 64 * workers}
    steps = EPOCHS * -(-len(job["data"][0]) // job["batch_size"])
    return workloads.score(job, baselines.job_loop(job, steps, 1, seed, build)[1])["accuracy"]


def compare(job, build, counts, seeds):
    serial, table = [synchronous(job, build, 1, seed) for seed in seeds], {}
    for workers in counts:
        table[workers] = [
            serial,
            [synchronous(job, build, workers, seed) for seed in seeds],
            *([emulated(job, build, workers, on, seed) for seed in seeds] for on in (False, True)),
        ]
    return table


def print_rows(name, table):
    for workers, methods in table.items():
        row(name, workers, *(f"{100 * mean(each):.1f}" for each in methods), f"{100 * min(methods[-1]):.1f}")


def plot(tables, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.4, 3.4), layout="constrained")
    for panel, (name, table) in zip(figure.subplots(1, 2), tables.items(), strict=True):
        for place, (method, style) in enumerate(zip(METHODS, ["k:", "C1s--", "C3x--", "C0o-"], strict=True)):
            panel.plot(list(table), [100 * mean(methods[place]) for methods in table.values()], style, label=method)
        panel.set(
            title=name,
            xlabel="workers (emulated cores)",
            ylabel="MNIST test accuracy, %",
            xscale="log",
            ylim=(78, 98.5),
        )
        panel.set_xticks(COUNTS, map(str, COUNTS))
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def run(data, repeats):
    mlp, tables = workloads.mlp(data), {}
    heading("", "workers", *METHODS, "hogwild's worst seed")
    for name, build in OPTIMIZERS.items():
        tables[name] = compare(mlp, build, COUNTS, range(repeats))
        print_rows(f"MLP, {name}", tables[name])
    plot(tables, REPOSITORY / "docs" / "many-workers.png")
    for name, build in OPTIMIZERS.items():
        print_rows(f"CNN, {name}", compare(workloads.cnn(data), build, [16], [0]))
    shared = {workers: emulated(mlp, hogwild.optim.Adam, workers, True, 0) for workers in (16, 64)}
    print("\nMLP with hogwild.optim.Adam, one seed:", ", ".join(f"{value:.1%} at {n}" for n, value in shared.items()))

    def two_workers(stabilize, seed):
        result = workloads.train(mlp, stabilize=stabilize, epochs=EPOCHS, seed=seed)
        return result.samples / result.seconds, workloads.score(mlp, result.model)["accuracy"]

    runs = in_turns({on: lambda turn, on=on: two_workers(on, turn) for on in (True, False)}, 2 * repeats + 1)
    (rates_on, scores_on), (rates_off, scores_off) = (zip(*runs[on], strict=True) for on in (True, False))
    print(f"2 workers, stabilize on against off: speed {ratio(rates_on, rates_off)},", end=" ")
    print(f"accuracy {mean(scores_on):.2%} against {mean(scores_off):.2%}.")
