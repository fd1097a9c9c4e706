"""Torch's private interface for seeing every kernel that runs."""

from torch.utils._python_dispatch import TorchDispatchMode


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch would otherwise import its compiler for the first kernel, which takes two seconds."""
        return False
