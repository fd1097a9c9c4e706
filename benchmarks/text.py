"""A bag of words and word pairs against fastText, on the positive and negative phrases of the treebank."""

import functools
import itertools
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from scipy import sparse
from torch import nn
from torch.nn import functional as F

import hogwild
from benchmarks import workloads
from benchmarks.measuring import fresh_seconds, in_turns, peer_table

FASTTEXT = {"lr": 0.1, "epoch": 2, "dim": 10}
OURS = {"lr": 0.3, "epochs": 3, "size": 10, "batch_size": 1024, "sum": 1e-6}


@functools.cache
def phrases(data, split):
    """Each text with 0 or 1: every distinct phrase of the training trees, and the whole sentences of the others."""
    found = {}
    for line in (Path(data) / "sst" / f"{split}.txt").read_text(encoding="utf-8").lower().splitlines():
        words, open_nodes = [], []
        for label, word in re.findall(r"\((\d)|([^() ]+)|\)", line):
            if label:
                open_nodes.append((int(label), len(words)))
            elif word:
                words.append(word)
            elif (node := open_nodes.pop())[0] != 2 and (split == "train" or not open_nodes):
                found[" ".join(words[node[1] :])] = int(node[0] > 2)
    texts = list(found.items())
    return [texts[place] for place in np.random.default_rng(0).permutation(len(texts))]


def with_fasttext(data, seed, split="test", **settings):
    """Reading the dictionary and filling the table are left out: they are what a fit of no epochs takes."""
    import fasttext

    with tempfile.TemporaryDirectory() as folder:
        for name in ("train", split):
            lines = (f"__label__{label} {text}\n" for text, label in phrases(data, name))
            Path(folder, name).write_text("".join(lines), encoding="utf-8")
        seconds = []
        for own in ({"epoch": 0}, {}):
            started, options = time.monotonic(), FASTTEXT | settings | own
            model = fasttext.train_supervised(
                f"{folder}/train", wordNgrams=2, thread=2, seed=seed, verbose=0, **options
            )
            seconds.append(time.monotonic() - started)
        return {"seconds": seconds[1] - seconds[0], "score": model.test(f"{folder}/{split}")[1]}


def grams(text):
    words = [*text.split(" "), "</s>"]
    return [*words, *itertools.pairwise(words)]


@functools.cache
def bags(data, split):
    """A row for each phrase, with a column for each word and pair of the training set."""
    known = dict.fromkeys(gram for text, _ in phrases(data, "train") for gram in grams(text))
    numbers = dict(zip(known, itertools.count()))
    rows = [[numbers[gram] for gram in grams(text) if gram in numbers] for text, _ in phrases(data, split)]
    ids, ends = np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    matrix = sparse.csr_array((np.ones(len(ids), np.float32), ids, ends), (len(rows), len(numbers)))
    return matrix, torch.tensor([label for _, label in phrases(data, split)])


class Classifier(nn.Module):
    def __init__(self, rows, size):
        super().__init__()
        self.bag = nn.EmbeddingBag(rows, size, sparse=True, include_last_offset=True)
        self.head = nn.Linear(size, 2, bias=False)
        nn.init.uniform_(self.bag.weight, -0.1 / size, 0.1 / size)

    def forward(self, rows):
        return self.head(self.bag(rows.col_indices(), rows.crow_indices()))


def with_hogwild(data, seed, split="test", compiled=True, **settings):
    own, train = OURS | settings, bags(data, "train")
    job = {
        "model": lambda: Classifier(train[0].shape[1], own["size"]),
        "data": train,
        "loss": lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
        "optimizer": lambda params: hogwild.optim.RowAdagrad(params, own["lr"], initial_accumulator_value=own["sum"]),
        "schedule": lambda progress: 1 - progress,
        "evaluate": hogwild.accuracy(bags(data, split)),
    }
    result = workloads.train(job, compile=compiled, epochs=own["epochs"], batch_size=own["batch_size"], seed=seed)
    return {"seconds": result.seconds, "score": workloads.score(job, result.model)["accuracy"]}


def run(data, repeats):
    contenders = {"fastText": lambda turn: with_fasttext(data, turn), "hogwild": lambda turn: with_hogwild(data, turn)}
    peer_table(in_turns(contenders, 2 * repeats - 1), f"{len(phrases(data, 'train')):,} phrases", "test accuracy")
    ours, theirs = (fresh_seconds(each, data, 0) for each in (with_hogwild, with_fasttext))
    print(f"\nWhole processes: hogwild {ours:.1f} s, fastText {theirs:.1f} s.")
