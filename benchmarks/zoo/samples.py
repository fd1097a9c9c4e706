"""The zoo's data: parts of MNIST, SST and MovieLens from the folder `data`, and generated samples."""

import collections
import functools
import gzip
import re
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

VOCABULARY = 2000


@functools.cache
def digits(data, count=8192):
    def read(name, header):
        return torch.tensor(np.frombuffer(gzip.decompress((data / "mnist" / name).read_bytes()), np.uint8)[header:])

    images = read("t10k-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
    return images[:count] / 255, read("t10k-labels-idx1-ubyte.gz", 8)[:count].long()


class Sentences(NamedTuple):
    ids: list
    """0 pads, and 1 stands for a rare word."""
    tags: list
    labels: torch.Tensor
    text: str

    def padded(self):
        return pad_sequence([ids[:32] for ids in self.ids], batch_first=True)


@functools.cache
def sentences(data):
    trees = (data / "sst/train.txt").read_text().lower().splitlines()[:4096]
    tagged = [re.findall(r"\((\d) ([^() ]+)\)", tree) or [("2", ".")] for tree in trees]
    words = [word for sentence in tagged for _, word in sentence]
    common = collections.Counter(words).most_common(VOCABULARY - 2)
    numbers = {word: number for number, (word, _) in enumerate(common, 2)}
    return Sentences(
        ids=[torch.tensor([numbers.get(word, 1) for _, word in sentence]) for sentence in tagged],
        tags=[torch.tensor([int(tag) for tag, _ in sentence]) for sentence in tagged],
        labels=torch.tensor([int(tree[1]) for tree in trees]),
        text=" ".join(words),
    )


def ratings(data):
    """Pairs of a user's and a film's number, and the stars."""
    rows = np.loadtxt(data / "ml-latest-small/ratings.csv", delimiter=",", skiprows=1, max_rows=65536)
    pairs = np.stack([np.unique(column, return_inverse=True)[1] for column in rows.T[:2]], 1)
    return torch.tensor(pairs), torch.tensor(rows[:, 2]).float()


def table():
    rows = torch.randn(16384, 14)
    scores = rows[:, 0] * rows[:, 1] + rows[:, 2].sin() + 0.3 * torch.randn(len(rows))
    return rows, (scores > 0).long()


def forecasts():
    """48 values of a noisy series, and the next 12."""
    times = torch.arange(4096 + 59.0)
    series = (times / 4).sin() + 0.5 * (times / 27).cos() + 0.1 * torch.randn(len(times))
    return tuple(part.contiguous() for part in series.unfold(0, 60, 1).split([48, 12], 1))
