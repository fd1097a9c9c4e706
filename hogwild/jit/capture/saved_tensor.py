"""All of a tensor that Python can change without a kernel. The sandbox takes care of its values."""

from hogwild.runtime import internals
from hogwild.runtime.serialization.reachable import Node


class SavedTensor:
    def __init__(self, node: Node) -> None:
        tensor = node.value
        self.node = node
        self.requires_grad = tensor.requires_grad
        self.gradient = tensor.grad if tensor.is_leaf else None
        self._data = tensor.data
        self._hooks = internals.tensor_hooks(tensor)

    @property
    def has_new_memory(self) -> bool:
        return not self.node.value.is_set_to(self._data) and self.node.value.numel() > 0

    @property
    def has_new_hooks(self) -> bool:
        pairs = zip(self._hooks, internals.tensor_hooks(self.node.value), strict=True)
        return any(new and old is not new for old, new in pairs)

    def restore(self) -> None:
        tensor = self.node.value
        if self.has_new_memory:
            tensor.data = self._data
        if tensor.requires_grad != self.requires_grad and tensor.is_leaf:
            tensor.requires_grad_(self.requires_grad)
        if tensor.is_leaf and tensor.grad is not self.gradient:
            tensor.grad = self.gradient
        for old, new in zip(self._hooks, internals.tensor_hooks(tensor), strict=True):
            if old is None and new:
                new.clear()
