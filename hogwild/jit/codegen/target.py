"""All that is known of the processor."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from llvmlite import binding


@dataclass(frozen=True)
class Target:
    triple: str
    processor: str
    features: str = ""
    vector_bytes: int = 16
    registers: int = 16
    has_masks: bool = False
    """Whether one instruction loads or stores a part of a vector."""
    has_free_masks: bool = False
    """And takes no longer than for a whole one."""
    replaces_torch: bool = False
    """Whether generated kernels take the place of torch's. That needs a fused multiply-add."""

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_fast_blas(self) -> bool:
        """On AMD's processors, torch's BLAS does without its best kernels."""
        return not self.processor.startswith("znver")

    @property
    def splits_vectors(self) -> bool:
        """Whether half a vector takes half the time."""
        return self.processor == "znver4" and self.has_free_masks

    def lanes(self, dtype: np.dtype) -> int:
        return self.vector_bytes // dtype.itemsize


def describe(triple: str, processor: str, features: Mapping[str, bool]) -> Target:
    flags = ",".join(("+" if is_present else "-") + name for name, is_present in features.items())
    if Target(triple, processor).is_arm:  # each has NEON, though LLVM may name no feature
        return Target(triple, processor, flags, 16, 32, replaces_torch=True)
    if features.get("avx512bw"):
        return Target(triple, processor, flags, 64, 32, has_masks=True, has_free_masks=True, replaces_torch=True)
    if features.get("avx2") and features.get("fma"):
        return Target(triple, processor, flags, 32, 16, has_masks=True, replaces_torch=True)
    return Target(triple, processor, flags)


def host() -> Target:
    """It follows torch's own switch for doing without AVX-512."""
    triple = binding.get_process_triple()
    try:
        features = dict(binding.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot tell the features of every processor
        return describe(triple, "generic", {})
    if os.environ.get("ATEN_CPU_CAPABILITY") == "avx2":
        features |= {name: False for name in features if name.startswith(("avx512", "avx10", "amx"))}
    return describe(triple, binding.get_host_cpu_name(), features)
