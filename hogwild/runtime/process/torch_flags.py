"""The flags of `torch.backends` and their like, read in the caller and set in a child."""

import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import torch
import torch.backends.opt_einsum
import torch.utils.deterministic
from torch import backends

from hogwild.runtime import internals

_CUDA_MATMUL = "allow_fp16_reduced_precision_reduction allow_bf16_reduced_precision_reduction allow_fp16_accumulation"
# General before particular, since setting a precision also sets those below it.
_PRECISIONS = "cudnn mkldnn cuda.matmul cudnn.conv cudnn.rnn mkldnn.matmul mkldnn.conv mkldnn.rnn"


def capture() -> dict[str, object]:
    values = {}
    with warnings.catch_warnings(action="ignore"):  # some are deprecated
        for name, getter, _ in _flags():
            # An older flag cannot be read once its successor has been set, and an older torch lacks some.
            with suppress(RuntimeError, AttributeError):
                values[name] = getter()
    return values


def apply(values: dict[str, object]) -> None:
    with warnings.catch_warnings(action="ignore"):
        for name, getter, setter in _flags():
            # Only those that differ: even setting a flag to its default changes how torch reads related ones.
            with suppress(RuntimeError):
                if name not in values or getter() == values[name]:
                    continue
            if name in values:
                setter(values[name])


def _flags() -> Iterator[tuple[str, Callable[[], object], Callable]]:
    yield "matmul precision", torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    # Whatever these declare, so that a flag of a later torch is carried too.
    owners = [backends.cudnn, backends.mkldnn, backends.opt_einsum, torch.utils.deterministic]
    owners += [backends.miopen] if hasattr(backends, "miopen") else []
    attributes: list[tuple[object, str]] = [
        (owner, name)
        for owner in owners
        for name, value in vars(type(owner)).items()
        if hasattr(value, "__set__") and not name.startswith(("_", "fp32_precision"))
    ]
    attributes += [(backends.cuda.matmul, name) for name in _CUDA_MATMUL.split()]
    attributes += [(backends.quantized, "engine"), *internals.private_flags()]
    if hasattr(backends, "fp32_precision"):  # since torch 2.9
        attributes += [(backends, "fp32_precision")]
        attributes += [(operator.attrgetter(path)(backends), "fp32_precision") for path in _PRECISIONS.split()]
    for index, (owner, name) in enumerate(attributes):
        yield f"{index} {name}", partial(getattr, owner, name), partial(setattr, owner, name)
    cuda = backends.cuda
    future = torch.__future__
    for kind in ("flash", "mem_efficient", "math", "cudnn"):
        yield f"{kind} sdp", getattr(cuda, f"{kind}_sdp_enabled"), getattr(cuda, f"enable_{kind}_sdp")
    yield "sdp reduction", cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp
    yield "attention fast path", backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled
    yield "nnpack", internals.nnpack_enabled, backends.nnpack.set_flags
    for name in ("overwrite_module_params_on_conversion", "swap_module_params_on_conversion"):
        yield name, getattr(future, f"get_{name}"), getattr(future, f"set_{name}")
