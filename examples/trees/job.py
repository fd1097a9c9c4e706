"""A recursive network on the Stanford Sentiment Treebank, written for one node at a time."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from treebank import CLASSES, Tree, read_trees

import hogwild


class RecursiveNet(nn.Module):
    """A phrase's vector is a gated mix of its two children's and a new one made from both."""

    def __init__(self, words: list[str], width: int) -> None:
        """Row 0 is for any word that is not among `words`."""
        super().__init__()
        self.words = "\n".join(words)
        self.embedding = nn.Embedding(len(words) + 1, width, sparse=True)
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.compose = nn.Linear(2 * width, 4 * width)
        self.classify = nn.Linear(width, CLASSES)

    def get_extra_state(self) -> str:
        return self.words

    def set_extra_state(self, old_words: str) -> None:
        if not f"{self.words}\n".startswith(f"{old_words}\n"):
            raise ValueError("these weights are for other words. Keep the old trees, and add new ones after them.")

    @hogwild.batched
    def word(self, number: Tensor) -> Tensor:
        return F.dropout(self.embedding(number), 0.3, self.training)

    @hogwild.batched
    def phrase(self, left: Tensor, right: Tensor) -> Tensor:
        parts = self.compose(torch.cat([left, right]).tanh()).view(4, -1)
        return (parts[:3].sigmoid() * torch.stack([left, right, parts[3].tanh()])).sum(0)

    def forward(self, tree: Tree) -> list[Tensor]:
        """The vector of every node; the root's is last. They are computed when one is first used."""
        nodes = [self.word(number) for number in torch.tensor(tree.words)]
        for left, right in tree.phrases:
            nodes.append(self.phrase(nodes[left], nodes[right]))
        return nodes

    def scores(self, nodes: list[Tensor]) -> Tensor:
        return self.classify(torch.stack(nodes).tanh())


def batch_loss(model: RecursiveNet, trees: list[Tree]) -> Tensor:
    scores = model.scores([node for tree in trees for node in model(tree)])
    labels = torch.tensor([label for tree in trees for label in tree.labels])
    return F.cross_entropy(scores, labels, reduction="sum") / len(trees)


def root_accuracy(model: RecursiveNet, trees: list[Tree]) -> float:
    guesses = model.scores([model(tree)[-1] for tree in trees]).argmax(1)
    return (guesses == torch.tensor([tree.labels[-1] for tree in trees])).double().mean().item()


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
        "model": lambda: RecursiveNet(list(known), width),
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
