"""A recursive network on the Stanford Sentiment Treebank, one tree at a time."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from treebank import CLASSES, Tree, read_trees

import hogwild


class RecursiveNet(nn.Module):
    """A phrase's vector is a gated mix of its two children's and a new one made from both."""

    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width, sparse=True)
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.compose = nn.Linear(2 * width, 4 * width)
        self.classify = nn.Linear(width, CLASSES)

    def forward(self, tree: Tree) -> Tensor:
        """The class scores of every node; the root's are last."""
        nodes = list(F.dropout(self.embedding(torch.tensor(tree.words)), 0.3, self.training))
        for left, right in tree.phrases:
            parts = self.compose(torch.cat([nodes[left], nodes[right]]).tanh()).view(4, -1)
            choices = torch.stack([nodes[left], nodes[right], parts[3].tanh()])
            nodes.append((parts[:3].sigmoid() * choices).sum(0))
        return self.classify(torch.stack(nodes).tanh())


def tree_loss(model: nn.Module, tree: Tree) -> Tensor:
    return F.cross_entropy(model(tree), torch.tensor(tree.labels), reduction="sum")


def batch_loss(model: nn.Module, trees: list[Tree]) -> Tensor:
    return torch.stack([tree_loss(model, tree) for tree in trees]).mean()


def root_accuracy(model: nn.Module, trees: list[Tree]) -> float:
    return sum(int(model(tree)[-1].argmax()) == tree.labels[-1] for tree in trees) / len(trees)


def job(data_dir: Path = Path("data/sst"), width: int = 64, lr: float = 0.05) -> dict[str, Any]:
    """A recursive network for five-class sentiment. It runs with --mode shared or --mode sync.

    Args:
        data_dir: A folder that holds train.txt, dev.txt and test.txt.
        width: Numbers in the vector of a word or phrase.
        lr: Adagrad's learning rate.
    """
    splits = [read_trees(data_dir / f"{name}.txt") for name in ("train", "dev", "test")]
    known = dict.fromkeys(word for tree in splits[0] for word in tree.words)
    numbers = {word: number for number, word in enumerate(known, 1)}  # 0 is any other word
    train, dev, test = (
        [tree._replace(words=[numbers.get(word, 0) for word in tree.words]) for tree in split] for split in splits
    )
    return {
        "model": lambda: RecursiveNet(len(numbers) + 1, width),
        "data": train,
        "loss": batch_loss,
        "collate": list,
        "batch_size": 25,
        "optimizer": lambda params: hogwild.optim.Adagrad(params, lr=lr),
        "epochs": 3,
        "evaluate": lambda model: {
            "dev_accuracy": root_accuracy(model, dev),
            "test_accuracy": root_accuracy(model, test),
        },
        "maximize": "dev_accuracy",
    }
