"""Compares what two steps have written, up to rounding."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hogwild.jit.refusal import Refusal

Effect = dict[str, tuple[Tensor | None, Any]]
"""What a step wrote, by name: the value before, if there was one, and after."""
Experiment = Callable[[int], Effect]
"""Takes one step on fresh copies. Its argument, unless 0, seeds a shift of the weights in their last digits."""
GRADIENT = "the gradient of"
_TOLERANCE = 1e-3
_ATTEMPTS = 3
_CHUNK = 1 << 18


class Mismatch(Refusal):
    """The faster step has computed something else."""


class _Sizes(NamedTuple):
    error: float
    change: float
    value: float


def compare(eager: Experiment, fast: Experiment, precise: Experiment | None = None) -> None:
    """Raises Mismatch unless the two agree up to rounding.

    Rounding alone can flip a ReLU, and it is all there is to the gradient of a loss near 0. So a difference counts only
    if it stays when the weights shift in their last digits, and is larger than what that shift does, or `precise`.
    """
    earlier: list[Effect] = []
    for attempt in range(_ATTEMPTS):
        expected = eager(attempt)
        found = fast(attempt)
        odd = sorted(expected.keys() ^ found.keys())
        if odd:
            raise Mismatch(f"only one of it and the eager step gives {odd[0]}")
        differing = _differences(expected, found, earlier)
        if differing and precise and attempt:
            differing = _differences(expected, found, [*earlier, precise(attempt)])
        if not differing:
            return
        earlier = [expected]
    raise Mismatch(next(iter(differing.values())))


def _differences(expected: Effect, found: Effect, others: Sequence[Effect]) -> dict[str, str]:
    differing = {}
    measured = {}
    for name, (before, right) in expected.items():
        got = found[name][1]
        if not (isinstance(right, Tensor) and isinstance(got, Tensor)):
            if type(got) is not type(right) or got != right:
                differing[name] = f"{name} differs from the eager step's"
        elif got.shape != right.shape or got.dtype != right.dtype:
            differing[name] = f"{name} has another shape or type than the eager step's"
        elif right.is_floating_point() or right.is_complex():
            value = _distance(right, None)
            measured[name] = _Sizes(_distance(got, right), value if before is None else _distance(right, before), value)
        elif not torch.equal(got, right):
            differing[name] = f"{name} differs from the eager step's"
    largest = max((sizes.value for name, sizes in measured.items() if name.startswith(GRADIENT)), default=0.0)
    for name, (error, change, value) in measured.items():
        before, right = expected[name]
        eps = torch.finfo(right.dtype).eps
        allowed = max(_TOLERANCE, 4 * eps) * change + eps * value
        # A gradient that should be 0, as that of a bias before a normalization, is the rounding of the others.
        if error <= allowed or (name.startswith(GRADIENT) and max(error, value) <= min(256 * eps, 1e-4) * largest):
            continue
        alike = [other[name][1] for other in others if name in other and other[name][1].shape == right.shape]
        if not error <= allowed + 4 * max((_distance(right, other) for other in alike), default=0.0) < math.inf:
            share = f" by {error / change:.1%}{' of its change' * (before is not None)}" if change else ""
            differing[name] = f"{name} differs from the eager step's{share}"
    return differing


def _distance(first: Tensor, second: Tensor | None) -> float:
    """Entries that are the same infinity, as in a mask, or both NaN count for nothing."""
    squares = 0.0
    wide = torch.promote_types(first.dtype, torch.float64)
    parts = _chunks(first)
    for part, other in zip(parts, parts if second is None else _chunks(second), strict=True):
        norm = torch.linalg.vector_norm(part if second is None else part - other, dtype=wide).item()
        if not math.isfinite(norm):
            is_same = (part == other) | (part.isnan() & other.isnan())
            apart = part.nan_to_num(0, 0, 0) if second is None else (part - other).where(~is_same, 0)
            norm = torch.linalg.vector_norm(apart, dtype=wide).item()
        squares += norm * norm
    return math.sqrt(squares)


def _chunks(tensor: Tensor) -> Sequence[Tensor]:
    return [tensor] if tensor.numel() <= _CHUNK else tensor.reshape(-1).split(_CHUNK)


def shift(tensor: Tensor, generator: torch.Generator) -> None:
    """Change the last digits of each value."""
    if tensor.is_floating_point():
        noise = torch.rand(tensor.shape, generator=generator, dtype=tensor.dtype, device="cpu").to(tensor.device)
        tensor.addcmul_(tensor, noise.sub_(0.5), value=4 * torch.finfo(tensor.dtype).eps)


def comparable(name: str, value: Any) -> dict[str, Any]:
    """A number as a tensor, and a sparse gradient as its distinct rows."""
    if isinstance(value, Tensor) and value.is_sparse:
        summed = value.coalesce()
        return {name: summed.values(), f"the list of rows in {name}": summed.indices()}
    if isinstance(value, float) or type(value).__name__ == "float32":
        return {name: torch.tensor(float(value), dtype=torch.float64, device="cpu")}
    return {name: value.detach() if isinstance(value, Tensor) else value}
