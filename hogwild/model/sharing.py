"""Puts a model on its device and into shared memory for the length of a run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hogwild.runtime import shared_storages
from hogwild.runtime.serialization import cloning


@contextmanager
def prepared(model: nn.Module, criteria: Sequence[nn.Module], device: torch.device, share: bool) -> Iterator[None]:
    """Afterwards the model and the loss modules are where they were, with the gradients that they had."""
    home = next(model.parameters()).device
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    moving = [model, *criteria] if device.type != "cpu" else []
    moved: list[shared_storages.Moved] = []
    try:
        for module in moving:
            module.zero_grad()
            module.to(device)
        if share:
            moved = shared_storages.share(cloning.storages_of(model))
        yield
    finally:
        shared_storages.unshare(moved)
        model.zero_grad()
        for module in moving:
            module.to(home)
        for parameter, gradient in gradients.items():
            if gradient is not None:
                parameter.grad = gradient


def named_buffers_and_attributes(model: nn.Module) -> dict[str, Tensor]:
    """All its tensors but the parameters, each once."""
    found: dict[int, tuple[str, Tensor]] = {}
    for prefix, module in model.named_modules():
        for key, value in {**dict(module.named_buffers(recurse=False)), **vars(module)}.items():
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                found.setdefault(id(value), (f"{prefix}.{key}".lstrip("."), value))
    return dict(found.values())


def sparse_tables(model: nn.Module) -> set[Tensor]:
    return {
        module.weight
        for module in model.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    }


def large_dense_table(model: nn.Module) -> str | None:
    """The name of an embedding that is most of the model, and costs a step more than the rest of it does."""
    uses = [parameter for _, parameter in model.named_parameters(remove_duplicate=False) if parameter.requires_grad]
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and not layer.sparse and layer.weight.numel() >= 1_000_000:
            is_tied = sum(use is layer.weight for use in uses) != 1  # an output layer needs all rows anyway
            if not is_tied and 4 * layer.weight.numel() >= sum(use.numel() for use in uses):
                return name or "model"
    return None


def refuse_unshareable(model: nn.Module, device: torch.device) -> None:
    for name, layer in model.named_modules():
        if type(layer).__module__.startswith("torch.ao.") and any(
            not buffer.numel() for buffer in layer.buffers(False)
        ):
            raise ValueError(
                f"`{name}` is an observer for quantization, whose buffers get their size on first use. "
                "Call the model on one batch first."
            )
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"`{name}` belongs to a lazy layer that has not run yet. Call the model on one batch first."
            )
        if tensor.device.type not in ("cpu", device.type):
            cure = "Move the model to the CPU" + (", or train with device='cuda'." if tensor.is_cuda else ".")
            raise ValueError(f"`{name}` is on {tensor.device}, where it cannot be shared for work on {device}. {cure}")
