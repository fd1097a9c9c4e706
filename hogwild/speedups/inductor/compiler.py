"""The helper process that compiles one graph: `python -m hogwild.speedups.inductor.compiler FOLDER PARENT`.

FOLDER holds the graph, and is Inductor's cache too. So a killed compiler leaves nothing for the next to trip on.
"""

import functools
import hashlib
import json
import math
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

GRAPH = "graph.json"
_LONGEST_SHORT_SUM = 32


def main(folder: Path, parent: int) -> None:
    os.umask(0o077)
    threading.Thread(target=_end_with, args=(parent, folder), daemon=True).start()
    try:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TMPDIR"] = _without_spaces(folder)
        library = _compile(json.loads((folder / GRAPH).read_text()))
        name = f"{folder.stem}-{checksum(library)}"
        for calls in library.parent.glob("*.wrapper.json"):  # of operations that the library has torch run
            calls.replace(folder.with_name(f"{name}.json"))
        library.replace(folder.with_name(f"{name}.so"))
    except Exception as error:
        headline = str(error).strip().partition("\n")[0]
        shutil.rmtree(folder, ignore_errors=True)  # first, in case the disk is full
        with suppress(OSError):
            folder.with_suffix(".failed").write_text(f"Inductor raised {type(error).__name__}: {headline}")
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def load_graph(graph: dict[str, Any]) -> tuple[Callable, list]:
    """The function, and inputs of the right form."""
    import torch

    from hogwild.speedups.inductor.checks import Checks

    names: dict[str, Any] = {"torch": torch, "aten": torch.ops.aten, "device": torch.device, "Checks": Checks}
    names |= {"inf": math.inf, "nan": math.nan, "flat": _flat}
    exec(graph["code"], names)
    inputs = [
        torch.empty_strided(shape, strides, dtype=getattr(torch, kind), device="cpu")
        for shape, strides, kind in graph["inputs"]
    ]
    return lambda *tensors: names["forward"](*tensors), inputs


def _flat(results: Any) -> list:
    return [part for own in results for part in _flat(own)] if isinstance(results, list | tuple) else [results]


def _without_spaces(folder: Path) -> str:
    """Inductor does not quote the paths that it gives to the C++ compiler."""
    alias = f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_RDONLY)}"
    return alias if os.path.isdir(alias) else str(folder)


def _end_with(parent: int, folder: Path) -> None:
    while os.getppid() == parent:
        time.sleep(0.02)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # the C++ compiler too


def _compile(graph: dict[str, Any]) -> Path:
    import torch  # only now, so that the parent is watched meanwhile

    from hogwild.runtime import inductor
    from hogwild.runtime.console import tqdm_without_side_effects

    torch.set_default_dtype(getattr(torch, graph["default_dtype"]))
    torch.set_num_threads(graph["threads"])
    with tqdm_without_side_effects():
        return Path(inductor.compile_ahead_of_time(*load_graph(graph), {torch.ops.aten.sum.dim_IntList: _short_sum}))


def _short_sum(values: Any, dims: list[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """A sum over a few vectors of each sample, such as its negatives, as additions.

    Inductor would vectorise it along the short, strided dimension, which made a skip-gram step six times as slow.
    """
    if dtype or not values.is_floating_point() or values.element_size() < 4 or values.dim() < 3 or len(dims or ()) != 1:
        return NotImplemented
    dim = (dims or [0])[0] % values.dim()
    if not (0 < dim < values.dim() - 1 and 2 <= values.shape[dim] <= _LONGEST_SHORT_SUM):
        return NotImplemented
    total = functools.reduce(lambda first, second: first + second, values.unbind(dim)).contiguous()
    return total.unsqueeze(dim) if keepdim else total


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
