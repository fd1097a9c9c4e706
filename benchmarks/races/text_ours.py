"""text_ours.py FOLDER SETTINGS PART: fastText's model, in PyTorch. It hashes words as well as word pairs."""

import functools
import itertools
import json
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import hogwild

BUCKETS = 1 << 21
CLASSES = 10
LINES = 1024
BASE = 0x9E3779B97F4A7C15


@functools.cache
def powers(base, count):
    return np.full(count, base, np.uint64).cumprod()


def hashes_of(text, starts):
    """A polynomial of each word's bytes, modulo 2 ** 64, for all words at once."""
    count = 1 << len(text).bit_length()
    sums = np.add.reduceat(np.maximum(text, ord(" ")) * powers(BASE, count)[: len(text)], starts)
    polynomials = sums * powers(pow(BASE, -1, 1 << 64), count)[starts]
    return (polynomials * np.uint64(BASE) >> 32).astype(np.int64)


def batch_of(lines):
    """Ids, offsets and labels. A line's label becomes a word that all lines have, as fastText's end of line is."""
    text = np.frombuffer(b"".join(lines), np.uint8)
    starts = np.concatenate([[0], np.flatnonzero(text[:-1] <= ord(" ")) + 1])
    hashes = hashes_of(text, starts)
    firsts = np.flatnonzero(text[starts] == ord("_"))
    labels = text[starts[firsts] + len("__label__")].astype(np.int64) - ord("0")
    hashes[firsts] = 0
    pairs = hashes * 116049371 + np.roll(hashes, -1)
    ids = np.stack([hashes, pairs], 1).ravel() & (BUCKETS - 1)
    return torch.from_numpy(ids).int(), torch.from_numpy(2 * firsts).int(), torch.from_numpy(labels)


@functools.cache
def batches(path, rank=0, count=1):
    with path.open("rb") as file:
        groups = iter(lambda: list(itertools.islice(file, LINES)), [])
        return [batch_of(lines) for lines in itertools.islice(groups, rank, None, count)]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag.from_pretrained(torch.zeros(BUCKETS, 16), freeze=False, sparse=True)
        self.head = nn.Linear(16, CLASSES, bias=False)

    def forward(self, ids, offsets):
        return self.head(self.bag(ids, offsets))


folder = Path(sys.argv[1])
rate = json.loads(sys.argv[2])["lr"]
model = hogwild.train(
    Classifier,
    lambda worker: batches(folder / "train.txt", worker.rank, worker.count),
    lambda model, batch: F.cross_entropy(model(*batch[:2]), batch[2]),
    optimizer=lambda params: hogwild.optim.RowAdagrad(params, rate, initial_accumulator_value=1e-8),
    schedule=lambda progress: 1 - progress,
    epochs=5,
    progress=False,
).model
with torch.no_grad():
    held_out = batches(folder / f"{sys.argv[3]}.txt")
    hits = [model(ids, offsets).argmax(1) == labels for ids, offsets, labels in held_out]
print(torch.cat(hits).float().mean().item())
