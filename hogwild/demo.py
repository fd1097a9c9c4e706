"""The job that runs when none is named: a small network on digit images that are generated here."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import hogwild

_SIZE = 16
# Three columns by five rows, for the digits 0 to 9.
_GLYPHS = [
    "### #.# #.# #.# ###",
    ".#. ##. .#. .#. ###",
    "### ..# ### #.. ###",
    "### ..# .## ..# ###",
    "#.# #.# ### ..# ..#",
    "### #.. ### ..# ###",
    "#.. #.. ### #.# ###",
    "### ..# .#. .#. .#.",
    "### #.# ### #.# ###",
    "### #.# ### ..# ..#",
]


def generate_digits(count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Each image is a glyph, stretched, slanted and moved at random, under noise."""
    glyphs = torch.tensor([[[float(dot == "#") for dot in row] for row in glyph.split()] for glyph in _GLYPHS])
    labels = torch.randint(10, (count,), generator=generator)
    jitter = (torch.rand(count, 2, 3, generator=generator) - 0.5) * torch.tensor([[0.8, 0.9, 0.9], [0.5, 0.4, 0.5]])
    warps = torch.tensor([[2.0, 0, 0], [0, 1.4, 0]]) + jitter
    grid = functional.affine_grid(warps, [count, 1, _SIZE, _SIZE], align_corners=False)
    images = functional.grid_sample(glyphs[labels, None], grid, align_corners=False)
    return images + 0.15 * torch.randn(images.shape, generator=generator), labels


def job(lr: float = 1e-3, hidden: int = 128) -> dict[str, Any]:
    """A demo on generated digit images.

    Args:
        lr: Adam's learning rate.
        hidden: Units in the hidden layer.
    """
    print("Demo: a small network on generated digit images (not MNIST; for that see examples/mnist).", file=sys.stderr)
    generator = torch.Generator().manual_seed(0)
    return {
        "model": lambda: nn.Sequential(nn.Flatten(), nn.Linear(_SIZE**2, hidden), nn.ReLU(), nn.Linear(hidden, 10)),
        "data": generate_digits(30_000, generator),
        "loss": nn.CrossEntropyLoss(),
        "optimizer": lambda params: torch.optim.Adam(params, lr=lr),
        "epochs": 25,
        "evaluate": hogwild.accuracy(generate_digits(2_000, generator)),
        "eval_every": 0.25,
        "maximize": "accuracy",
    }
