"""Small models and data, the serial loop that results are compared with, and ways to watch processes."""

import contextlib
import copy
import json
import os
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil
import torch
from torch import nn

import hogwild

REPOSITORY = Path(__file__).parents[1]
FIXTURES = REPOSITORY / "tests/fixtures"
CROSS_ENTROPY = nn.CrossEntropyLoss()


def blobs(count=96, seed=0, dtype=torch.float32):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    return inputs, inputs[:, :3].argmax(1)


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.Tanh(), nn.Linear(16, 3))


class Recursive(nn.Module):
    """Takes one ragged sample, and uses its branches unevenly."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(30, 4, sparse=True)
        self.join, self.rare, self.unused = nn.Linear(8, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, tokens):
        state, *rest = self.words(torch.tensor(tokens))
        for vector in rest:
            state = self.join(torch.cat([state, vector])).tanh()
        return self.rare(state) if len(tokens) > 5 else state


def size(model, sample):
    return model(sample).square().sum()


def ragged(draw, count):
    return [[draw.randrange(30) for _ in range(draw.randint(1, 8))] for _ in range(count)]


def sgd(params):
    return torch.optim.SGD(params, lr=0.1, momentum=0.9)


def classify(model, batch):
    return CROSS_ENTROPY(model(batch[0]), batch[1])


def train(model, data=None, loss=CROSS_ENTROPY, **options):
    options = {"workers": 2, "progress": False, "seed": 0, **options}
    return hogwild.train(model, blobs() if data is None else data, loss, **options)


def in_order(data, batch_size, epochs=1):
    return list(zip(*(column.split(batch_size) for column in data), strict=True)) * epochs


def serial(model, batches, optimizer=sgd, loss=classify, clip=None, schedule=None):
    """A copy of the model after a plain PyTorch loop."""
    model = copy.deepcopy(model)
    built = optimizer(list(model.parameters()))
    optimizers = built if isinstance(built, list) else [built]
    rates = {id(group): group["lr"] for each in optimizers for group in each.param_groups}
    for step, batch in enumerate(batches):
        model.zero_grad()
        loss(model, batch).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        for each in optimizers:
            for group in each.param_groups if schedule else []:
                group["lr"] = rates[id(group)] * schedule(step / len(batches))
            each.step()
    return model


def assert_same(first, second, tolerance=1e-5):
    torch.testing.assert_close(dict(first.state_dict()), dict(second.state_dict()), rtol=tolerance, atol=tolerance)


class Notes:
    """Lines that any process may add."""

    def __init__(self, folder):
        self.path = Path(folder) / f"notes-{uuid.uuid4().hex}"
        self.path.touch()

    def add(self, value):
        with self.path.open("a") as file:
            file.write(json.dumps(value) + "\n")

    def read(self):
        return [json.loads(line) for line in self.path.read_text().splitlines()]

    def flat(self):
        return [item for line in self.read() for item in line]

    def loss(self, model, batch):
        """Notes the samples of a batch of numbers."""
        samples = (
            batch[0] if isinstance(batch, tuple) or isinstance(batch[0], torch.Tensor) and batch[0].ndim else batch
        )
        self.add([int(sample) for sample in samples])
        return sum(parameter.sum() for parameter in model.parameters()) * 1e-3


def first_time(marker):
    """True for one caller only, in any process."""
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def metrics_lines(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


class Program:
    """Another interpreter. Its descendants carry a mark, so that orphans are found too."""

    def __init__(self, *arguments, cwd=None, env=None, **streams):
        self.mark = uuid.uuid4().hex
        env = {**os.environ, "PYTHONPATH": f"{REPOSITORY}/tests:{REPOSITORY}", "TEST_MARK": self.mark, **(env or {})}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, **streams}
        command = [sys.executable, *map(str, arguments)]
        self.process = subprocess.Popen(command, cwd=cwd, env=env, text=True, start_new_session=True, **streams)

    def family(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self.mark:
                    found.append(process)
        return found

    def finish(self, code=0, seconds=90):
        """The output, once it has ended with this exit code and left no process."""
        try:
            output = self.process.communicate(timeout=seconds)[0]
            assert code is None or self.process.returncode == code, output
            assert wait_until(lambda: not self.family(), 5), self.family()
            return output
        finally:
            for process in self.family():
                process.kill()
            self.process.wait()


def script(folder, text):
    path = Path(folder) / "script.py"
    path.write_text(textwrap.dedent(text))
    return path
