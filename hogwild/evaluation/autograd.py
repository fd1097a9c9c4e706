"""Evaluations run without autograd, unless the model or the loss takes derivatives itself."""

from collections.abc import Callable
from typing import TypeVar

import torch

R = TypeVar("R")


def without_autograd_if_possible(compute: Callable[[], R]) -> R:
    try:
        with torch.no_grad():
            return compute()
    except RuntimeError as error:
        if "require grad" not in str(error):  # torch has no class for it
            raise
    with torch.enable_grad():
        return compute()
