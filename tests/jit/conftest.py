import dataclasses

import pytest
import torch
from llvmlite import binding

from hogwild.jit.codegen import target
from hogwild.jit.codegen.llvm import engine


@pytest.fixture(autouse=True)
def no_child_is_left():
    """These tests need no fork server."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def compilers():
    found = {"this processor": engine.compiler()}
    host = found["this processor"].target
    if not host.is_arm and host.replaces_torch:
        features = {
            name: has and "512" not in name and "avx10" not in name
            for name, has in binding.get_host_cpu_features().items()
        }
        narrow = target.describe(host.triple, "haswell", features)
        found["AVX2"] = engine.Compiler(narrow)
        found["as NEON"] = engine.Compiler(dataclasses.replace(narrow, vector_bytes=16, registers=32, has_masks=False))
    return found


@pytest.fixture(params=["this processor", "AVX2", "as NEON"])
def processor(request, compilers, monkeypatch):
    """The last has NEON's vectors and its lack of masks, in this processor's instructions."""
    if request.param not in compilers or not compilers[request.param].target.replaces_torch:
        pytest.skip("this processor cannot run that code")
    monkeypatch.setattr(engine, "compiler", lambda: compilers[request.param])
