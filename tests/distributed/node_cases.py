"""Runs on each of two nodes under torchrun, for test_cluster.py: `node_cases.py FOLDER CASE...`."""

import os
import random
import signal
import sys
import time
from pathlib import Path

import psutil
import torch
from torch import nn
from toys import blobs, classify, first_time, mlp, sgd, train

import hogwild
from hogwild.distributed import cluster
from hogwild.driver import saving
from hogwild.jit.check.snapshot import Snapshot
from hogwild.runtime.process.launcher import fork_server
from hogwild.worker import WORKER_MODULES

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])


def noting(name, delay=0.0):
    """A loss that notes its node's samples."""

    def loss(model, batch):
        with open(FOLDER / f"{name}-{RANK}.txt", "a") as file:
            print(*batch[2].tolist(), file=file)
        time.sleep(delay)
        return classify(model, batch)

    return loss


def numbered(count):
    return *blobs(count), torch.arange(count)


def shared():
    torch.manual_seed(RANK)
    options = {"evaluate": hogwild.accuracy(blobs(300, 1)), "run_dir": FOLDER / f"run-{RANK}", "progress": True}
    model = mlp(nn.BatchNorm1d(16))
    return train(
        model,
        numbered(2003),
        noting("shared", 0.002),
        workers=1 + RANK,
        batch_size=16,
        epochs=2,
        optimizer=sgd,
        **options,
    )


def slow():
    return train(mlp(), numbered(1600), noting("slow", 0.03 if RANK else 0.01), workers=1, batch_size=8)


def uneven():
    return train(mlp(), lambda worker: [blobs()] * (30 * worker.rank), workers=1)


def stopped():
    options = {"evaluate": lambda model: {"one": 1}, "eval_every": 0.1, "callback": lambda evaluation: True}
    return train(mlp(), workers=1, seconds=60, **options)


def divided():
    """One step for each worker."""
    return train(mlp(), lambda worker: [blobs()], workers=None)


def timed():
    return train(mlp(), workers=1, seconds=0.5)


def rows():
    """Each node pushes a row of its own, and both push row 2."""

    def data(worker):
        for _ in range(50):
            time.sleep(0.004)
            yield torch.tensor([worker.rank, 2])

    model = nn.Embedding(4, 2, sparse=True, _weight=torch.zeros(4, 2))
    options = {"optimizer": lambda params: torch.optim.SGD(params, 1), "average_every": 0.01}
    return train(model, data, lambda model, batch: -model(batch).sum(), workers=1, **options)


def mixing():
    """Whether a node sees the other's row move while it trains."""

    def loss(model, batch):
        if model.weight[1 - RANK].any():
            (FOLDER / f"mixed-{every}").touch()
        return -model(batch).sum()

    def data(worker):
        for step in range(30):
            time.sleep(0.02 if step else 0.3)
            yield torch.tensor([worker.rank])

    for every in (0.01, 1000):
        result = train(nn.Embedding(2, 2, _weight=torch.zeros(2, 2)), data, loss, workers=1, average_every=every)
    return result


def independent():
    return train(mlp, mode="independent", workers=1, members=3, epochs=2, evaluate=hogwild.accuracy(blobs()))


def own_loop():
    """Node 1 logs 3 and node 0 logs 1. The score is best at step 20."""

    def step(model, batch, optimizer):
        optimizer.zero_grad()
        classify(model, batch).backward()
        optimizer.step()
        return {"node": 1 + 2 * RANK, f"rate {RANK}": optimizer.param_groups[0]["lr"]}

    def evaluate(model):
        return {"error": abs(hogwild.current_worker().step - 20), "bias": model[0].bias[0]}

    options = {
        "scheduler": lambda each: torch.optim.lr_scheduler.ExponentialLR(each, 0.5),
        "scheduler_every": "evaluation",
    }
    options |= {"evaluate": evaluate, "minimize": "error", "patience": 2, "eval_every": "10 steps", "optimizer": sgd}
    return train(mlp, loss=None, step=step, workers=1, steps=500, **options)


def compiled():
    def optimizer(params):
        """The weights change during each check, as they do when an averaging falls into it."""
        changed = Snapshot.changed
        Snapshot.changed = lambda self: (params[0].data[50:].add_(1), changed(self))[1]
        return hogwild.optim.Adagrad(params)

    data, model = (torch.arange(960) % 50, blobs(960)[1]), nn.Sequential(nn.Embedding(60, 3, sparse=True))
    options = {"optimizer": optimizer, "batch_size": 8, "average_every": 0.01, "eval_every": "epoch"}
    return train(model, data, workers=1, compile=True, epochs=3, **options)


class ByRankAndWorker(torch.utils.data.IterableDataset):
    def __init__(self, name, by_rank, by_worker):
        self.reads, self.by_rank, self.by_worker = FOLDER / f"{name}-reads", by_rank, by_worker

    def __iter__(self):
        samples, info = range(90), torch.utils.data.get_worker_info()
        if self.by_rank:
            samples = samples[torch.distributed.get_rank() :: torch.distributed.get_world_size()]
        if self.by_worker and info:
            samples = samples[info.id :: info.num_workers]
        with open(self.reads, "a") as file:
            print(len(samples) * bool(info or not self.by_worker), file=file)
        return ((torch.zeros(6), 0, each) for each in samples)


def sharded():
    for name, kinds in {"rank": (True, False), "worker": (False, True), "both": (True, True)}.items():
        train(mlp(), ByRankAndWorker(name, *kinds), noting(name), workers=2, batch_size=4)


def refused():
    messages = []
    for options in ({"mode": "sync"}, {"data": blobs(50 + RANK)}):
        try:
            train(mlp(), **options)
        except ValueError as error:
            messages.append(str(error))
    return messages


def own_group():
    torch.distributed.init_process_group("gloo")
    result = train(mlp, workers=1, steps=11)
    family = [psutil.Process(), psutil.Process().parent()]
    listening = {each.laddr.ip for one in family for each in one.net_connections() if each.status == "LISTEN"}
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    return result.steps, listening


def killed():
    node, run_dir = os.getpid(), FOLDER / f"run-{RANK}"
    saving.FIRST_CHECKPOINT_SECONDS = 0.2
    note = noting("killed", 0.02)

    def loss(model, batch):
        if RANK == 1 and (FOLDER / "run-0/checkpoint.pt").exists() and first_time(FOLDER / "killed"):
            os.kill(node, signal.SIGKILL)
        return note(model, batch)

    return train(mlp, numbered(800), loss, workers=1, batch_size=8, run_dir=run_dir, resume=True)


def unfrozen():
    model = nn.Embedding.from_pretrained(torch.zeros(800, 1))
    model.head = nn.Linear(1, 1)

    def loss(model, batch):
        model.weight.requires_grad_(hogwild.current_worker().epoch >= 1)
        return model(batch[0]).sum() + model.head(torch.ones(1)).square().sum()

    return train(model, (torch.arange(800),), loss, batch_size=10, epochs=2, workers=1, optimizer=sgd)


class ShuffledShards(torch.utils.data.IterableDataset):
    def __iter__(self):
        samples = list(range(200))[int(os.environ["RANK"]) :: 2]
        random.Random().shuffle(samples)
        return iter(torch.tensor(samples))


def own_data():
    options = {"loss": lambda model, batch: model(batch).sum(), "batch_size": 10, "workers": 1}
    try:
        train(nn.Embedding(200, 1), torch.arange(200)[RANK::2], **options)
    except ValueError as error:
        return str(error), train(nn.Embedding(200, 1), ShuffledShards(), **options).samples


def unsafe_message():
    with cluster.joined() as nodes:
        try:
            nodes.gather(Path("anything"))
        except TypeError as error:
            return str(error)


def chosen():
    (FOLDER / f"short-{RANK}.txt").touch()
    options = {"workers": None, "batch_size": 8, "optimizer": lambda params: torch.optim.SGD(params, 0.5, 0.9)}
    dense = train(mlp(nn.BatchNorm1d(16)), numbered(400), noting("short"), **options)
    table = nn.Embedding(20_000, 2, sparse=True)
    for name, start in (("uses", 0.0), ("total", 0), ("highest", 0.0)):
        table.register_buffer(name, torch.full((20_000 if name == "uses" else 1,), start))

    def counting(model, batch):
        model.uses[batch[0]] += 1
        model.total = model.total + len(batch[0])
        model.highest.clamp_(min=batch[0].max())
        time.sleep(0.002)
        return model(batch[0]).square().mean()

    return dense, train(table, (torch.arange(20_000),), counting, workers=None, batch_size=32)


def survivor():
    """Node 1 fails but lives on, so torchrun does not end node 0."""
    try:
        train(mlp, loss=lambda model, batch: classify(model, batch) * (1 / (1 - RANK)), workers=1, seconds=60)
    except (ConnectionError, hogwild.WorkerError) as error:
        (FOLDER / f"survived-{RANK}").touch()
        deadline = time.monotonic() + 20
        while len(list(FOLDER.glob("survived-*"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        return type(error).__name__, len(list(FOLDER.glob("survived-*")))


if __name__ == "__main__":
    with fork_server(1, WORKER_MODULES):
        for case in sys.argv[2:]:
            torch.save(globals()[case](), FOLDER / f"{case}-{RANK}.pt")
