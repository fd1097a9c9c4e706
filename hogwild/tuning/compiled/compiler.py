"""The helper process that compiles one graph: `python -m hogwild.tuning.compiled.compiler FOLDER PARENT`.

FOLDER holds the graph, and is Inductor's cache too. So a killed compiler leaves nothing for the next to trip on.
"""

import hashlib
import json
import math
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

GRAPH = "graph.json"


def main(folder: Path, parent: int) -> None:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    try:
        library = _compile(json.loads((folder / GRAPH).read_text()))
        name = f"{folder.stem}-{checksum(library)}"
        for calls in library.parent.glob("*.wrapper.json"):  # of operations that the library has torch run
            calls.replace(folder.with_name(f"{name}.json"))
        library.replace(folder.with_name(f"{name}.so"))
    except Exception as error:
        headline = str(error).strip().partition("\n")[0]
        folder.with_suffix(".failed").write_text(f"Inductor raised {type(error).__name__}: {headline}")
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.02)
    os.killpg(0, signal.SIGKILL)  # the C++ compiler too


def _compile(graph: dict[str, Any]) -> Path:
    import torch  # only now, so that the parent is watched meanwhile

    from hogwild.runtime import internals
    from hogwild.runtime.console import tqdm_without_side_effects

    torch.set_default_dtype(getattr(torch, graph["default_dtype"]))
    torch.set_num_threads(graph["threads"])
    with tqdm_without_side_effects():
        return Path(internals.compile_ahead_of_time(*load_graph(graph)))


def load_graph(graph: dict[str, Any]) -> tuple[Any, list]:
    """The function, and inputs of the right form."""
    import torch

    names: dict[str, Any] = {"torch": torch, "device": torch.device, "inf": math.inf, "nan": math.nan}
    exec(graph["code"], names)
    inputs = [
        torch.empty_strided(shape, strides, dtype=getattr(torch, kind)) for shape, strides, kind in graph["inputs"]
    ]
    return lambda *tensors: names["forward"](None, *tensors), inputs


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
