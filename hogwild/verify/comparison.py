"""Compares what two steps have written, up to rounding."""

from collections.abc import Callable

import torch
from torch import Tensor

from hogwild.verify.refusal import Refusal

Effect = dict[str, tuple[Tensor | None, Tensor]]
"""What a step wrote, by name: the value before, if there was one, and after."""
Experiment = Callable[[int], Effect]
"""Takes one step on fresh copies. Its argument, unless 0, seeds a shift of the weights in their last digits."""
_TOLERANCE = 1e-3
_ATTEMPTS = 3


def compare(eager: Experiment, fast: Experiment) -> None:
    """Raises Refusal unless the two agree up to rounding.

    Rounding alone can flip a ReLU, and it is all there is to a gradient that should be 0. So a difference counts
    only if it stays when the weights shift in their last digits, and is larger than what that shift does.
    """
    references: list[Effect] = []
    for attempt in range(_ATTEMPTS):
        references.append(eager(attempt))
        difference = _first_difference(references, fast(attempt))
        if not difference:
            return
    raise Refusal(str(difference))


def _first_difference(references: list[Effect], found: Effect) -> str | None:
    expected = references[-1]
    odd = sorted(expected.keys() ^ found.keys())
    if odd:
        return f"only one of it and the eager step gives {odd[0]}"
    for name, (before, right) in expected.items():
        got = found[name][1]
        if got.shape == right.shape and got.dtype == right.dtype and torch.equal(got, right):
            continue
        if got.shape != right.shape or got.dtype != right.dtype or not (got.is_floating_point() or got.is_complex()):
            return f"{name} differs from the eager step's"
        eps = torch.finfo(right.dtype).eps
        change = _distance(right, before)
        others = [
            reference[name][1]
            for reference in references[:-1]
            if name in reference and reference[name][1].shape == right.shape
        ]
        noise = min((_distance(right, other) for other in others), default=0.0)
        allowed = max(_TOLERANCE, 4 * eps) * change + eps * _distance(right, None) + 4 * noise
        error = _distance(got, right)
        if not error <= allowed:
            share = f" by {error / change:.1%}{' of its change' * (before is not None)}" if change else ""
            return f"{name} differs from the eager step's{share}"
    return None


def _distance(first: Tensor, second: Tensor | None) -> float:
    """Entries that are the same infinity, as in a mask, count for nothing."""
    apart = first.nan_to_num(0, 0, 0) if second is None else (first - second).where(first != second, 0)
    return torch.linalg.vector_norm(apart, dtype=torch.promote_types(apart.dtype, torch.float64)).item()


def shift(tensor: Tensor, generator: torch.Generator) -> None:
    """Change the last digits of each value."""
    if tensor.is_floating_point():
        factor = 1 + (torch.rand(tensor.shape, generator=generator, dtype=torch.float64, device="cpu") - 0.5) * (
            4 * torch.finfo(tensor.dtype).eps
        )
        tensor.mul_(factor.to(tensor))
