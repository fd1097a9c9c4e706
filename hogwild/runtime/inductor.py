"""The private interfaces of torch's compiler. Only the compiled step imports this."""

import getpass
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor


def python_dispatcher() -> AbstractContextManager:
    """Under it, recurrent layers are taken apart as `torch.compile` takes them apart."""
    import torch._meta_registrations  # noqa: F401  # it registers those forms
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def cache_folder() -> str:
    """Inductor's own. Asking Inductor would import it, which takes seconds."""
    user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    default = os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")
    return os.path.abspath(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default)


def compile_ahead_of_time(function: Callable, inputs: list[Tensor], decompositions: Mapping[Any, Callable]) -> str:
    """The path of a shared library, from AOTInductor."""
    from torch._inductor import aot_compile
    from torch.fx.experimental.proxy_tensor import make_fx

    # The cache is new for each graph, so trial programs and precompiled headers would never pay.
    options = {"cpp.vec_isa_ok": True, "aot_inductor.precompile_headers": False, "compile_threads": 1}
    with torch.no_grad():
        module = make_fx(function, decompositions, tracing_mode="fake")(*inputs)
        return str(aot_compile(module, tuple(inputs), options=options))


def load_compiled(path: str) -> Callable[[list[Tensor]], list[Tensor]]:
    return torch._C._aoti.AOTIModelContainerRunnerCpu(path, 1).run  # type: ignore[attr-defined, call-arg]
