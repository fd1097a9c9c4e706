"""text_ours.py FOLDER SETTINGS: fastText's model, in PyTorch. It hashes words as well as word pairs."""

import functools
import json
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import hogwild

BUCKETS = 1 << 21
CLASSES = 10
LINES = 1024
LABELS = np.array([zlib.crc32(b"__label__%d" % label) for label in range(CLASSES)])


def batch_of(lines):
    """Ids, offsets and labels. A line's label becomes a word that all lines have, as fastText's end of line is."""
    tokens = b"".join(lines).split()
    hashes = np.fromiter(map(zlib.crc32, tokens), np.int64, len(tokens))
    starts = np.cumsum([0, *(line.count(b" ") + 1 for line in lines[:-1])])
    labels = (hashes[starts, None] == LABELS).argmax(1)
    hashes[starts] = 0
    pairs = hashes * 116049371 + np.roll(hashes, -1)
    ids = np.stack([hashes, pairs], 1).ravel() % BUCKETS
    return torch.from_numpy(ids), torch.from_numpy(2 * starts), torch.from_numpy(labels)


@functools.cache
def batches(path, rank=0, count=1):
    lines = path.read_bytes().splitlines(keepends=True)
    return [batch_of(lines[start : start + LINES]) for start in range(0, len(lines), LINES)[rank::count]]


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
    hits = [model(ids, offsets).argmax(1) == labels for ids, offsets, labels in batches(folder / "test.txt")]
print(torch.cat(hits).float().mean().item())
