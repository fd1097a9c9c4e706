"""Keeps a model's parameters and buffers in shared memory when user code assigns to them."""

import torch
from torch import Tensor, nn

from hogwild.runtime import internals


class Bindings:
    """An assignment such as `weight.data = ...` points a name at private memory, which nobody else sees."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names = set(self._saved_names())
        self._bound: list[tuple[dict, str, Tensor, int, Tensor, str]] = []
        for prefix, module in model.named_modules():
            for table in internals.tensor_tables(module):
                for key, tensor in table.items():
                    if tensor is not None and tensor.layout == torch.strided and internals.is_persistent(module, key):
                        name = f"{prefix}.{key}".lstrip(".")
                        self._bound.append((table, key, tensor, tensor.data_ptr(), tensor.data, name))

    def keep_shared(self, sole_writer: bool) -> None:
        """Write rebound values back to shared memory."""
        for table, key, tensor, address, home, name in self._bound:
            current = table.get(key)
            if current is tensor and tensor.data_ptr() == address:
                continue
            fits = current is not None and current.shape == home.shape and current.dtype == home.dtype
            # A parameter written back whole would undo the other workers' updates since it was read.
            if not fits or (isinstance(tensor, nn.Parameter) and not (sole_writer and current is tensor)):
                raise RuntimeError(
                    f"`{name}` was given new memory, so it is no longer shared. Change it in place, as in "
                    f"`with torch.no_grad(): {key}.copy_(...)`, and keep its shape and type. "
                    "If it gets its size on first use, run the model on one batch before training."
                )
            home.copy_(current.detach())  # type: ignore[union-attr]
            table[key] = tensor
            tensor.data = home

    def reset(self) -> None:
        """Point every name at shared memory again, dropping what it was given."""
        for table, key, tensor, _, home, _ in self._bound:
            table[key] = tensor
            tensor.data = home

    def refuse_new_tensors(self) -> None:
        new = [name for name in self._saved_names() if name not in self._names]
        if new:
            raise RuntimeError(
                f"`{new[0]}` was created during training, so only one worker has it. "
                "Create it in __init__, or run the model once before training."
            )

    def _saved_names(self) -> list[str]:
        return [
            f"{prefix}.{key}".lstrip(".")
            for prefix, module in self._model.named_modules()
            for table in internals.tensor_tables(module)
            for key, tensor in table.items()
            if tensor is not None and internals.is_persistent(module, key)
        ]
