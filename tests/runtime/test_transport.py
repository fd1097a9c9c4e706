"""A worker's world is the caller's: what real scripts and libraries hold arrives faithfully."""

import pytest
from toys import Program, script

LIBRARY = """
import threading, torch
REGISTRY, TABLE, LOCK, MISSING = {}, None, threading.Lock(), object()

def load():
    global TABLE
    TABLE = torch.full((3,), 5.0)

def helper():
    return 1

class Settings:
    scale = 1

class Layer(torch.nn.Module):
    def forward(self, name, given=MISSING):
        with LOCK:
            return [REGISTRY[name](), TABLE.sum().item(), Settings.scale, helper(), given is MISSING]
"""

SCRIPT = """
import dataclasses, enum, functools, random, sys, types, warnings, xml.dom.minidom
from random import choice
import numpy, torch, hogwild, library
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_post_hook

def check(expected, model=None):
    def run(function):
        model_ = model or torch.nn.Linear(1, 1)
        def loss(model, batch):
            assert (got := function(model)) == expected, (function.__name__, got)
            return sum(each.sum() for each in model.parameters())
        for options in ({}, {"mode": "independent"}, {"mode": "sync"}):
            hogwild.train(model_, [0], loss, workers=1, progress=False, **options)
        print(function.__name__)
    return run

class Named(torch.nn.Linear):
    classes = 3
    def total(self):
        return torch.ones(self.classes).sum().item(), xml.dom.minidom.parseString("<a/>").firstChild.tagName

@check((3, "a"), Named(1, 1))
def attribute_names(model):
    return model.total()

@functools.lru_cache(maxsize=7)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

@functools.singledispatch
def kind(value):
    return "other"
kind.register(int, lambda value: "int")

@dataclasses.dataclass
class Config:
    color: enum.Enum = enum.Enum("Color", "RED").RED
    @functools.cached_property
    def name(self):
        return self.color.name

@torch.no_grad()
def decorated():
    return torch.is_grad_enabled()

@check((55, 7, "int", "other", "RED", False))
def decorated_and_cached_functions(model):
    return fibonacci(10), fibonacci.cache_info().maxsize, kind(1), kind(""), Config().name, decorated()

def counter():
    count = 0
    def add():
        nonlocal count
        count += 1
    return add, lambda: count
add, read = counter()

@check(1)
def closures_that_share_a_variable(model):
    before = read()
    add()
    return read() - before

@check(True)
def a_method_of_the_global_generator(model):
    random.seed(1)
    first = choice(range(10**9))
    random.seed(1)
    return first == random.choice(range(10**9))

class Manifold(torch.nn.Parameter):
    def curvature(self):
        return self.c
class Tagged(torch.Tensor):
    pass
curved = torch.nn.Linear(1, 1)
curved.weight = Manifold(torch.ones(1, 1))
curved.weight.c = -1
curved.register_buffer("tag", torch.ones(2).as_subclass(Tagged))

@check((-1, "Tagged", True), curved)
def subclasses_of_tensors(model):
    return model.weight.curvature(), type(model.tag + 1).__name__, model.weight.is_shared() and model.weight.is_leaf

generated = sys.modules["generated"] = types.ModuleType("generated")
exec("def twice(x):\\n    return 2 * x", vars(generated))
traced = torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(1, 4)))

@check((4, 4), traced)
def generated_modules(model):
    return generated.twice(2), len(model(torch.ones(1)))

library.REGISTRY["mine"] = lambda: "registered"
library.load()
library.Settings.scale, library.helper = 3, lambda: 2

@check(["registered", 15, 3, 2, True], torch.nn.Sequential(library.Layer(), torch.nn.Linear(1, 1)))
def the_state_of_an_imported_module(model):
    return model[0]("mine")

softplus = functional.softplus
functional.softplus = lambda *arguments: softplus(*arguments) * 0

@check(0)
def a_patch_of_torch(model):
    return torch.nn.Softplus()(torch.ones(())).item()

hooked = torch.nn.Linear(1, 1)
hooked.register_forward_hook(lambda *_: torch.tensor(7))
stepped = torch.zeros(()).share_memory_()
register_optimizer_step_post_hook(lambda *_: stepped.add_(1) and None)

@check(7, hooked)
def hooks(model):
    for _ in range(3):
        model.register_forward_hook(lambda *_: None).remove()
    return model(torch.ones(1)).item()
assert stepped == 3

class Mine(UserWarning):
    pass
warnings.simplefilter("error", Mine)
warnings.simplefilter("error", numpy.exceptions.ComplexWarning)

@check(2)
def warning_filters(model):
    raised = 0
    for category in (Mine, numpy.exceptions.ComplexWarning):
        try:
            warnings.warn("", category)
        except category:
            raised += 1
    return raised

backends = torch.backends
backends.mkldnn.enabled, backends.cudnn.benchmark = False, True
backends.mkldnn.matmul.fp32_precision, backends.cuda.matmul.fp32_precision = "bf16", "tf32"
backends.cuda.enable_flash_sdp(False)
backends.mha.set_fastpath_enabled(False)
torch.distributions.Distribution.set_default_validate_args(False)

@check((False, True, "bf16", "tf32", False, False, -1))
def backend_flags(model):
    return (
        backends.mkldnn.enabled, backends.cudnn.benchmark, backends.mkldnn.matmul.fp32_precision,
        backends.cuda.matmul.fp32_precision, backends.cuda.flash_sdp_enabled(), backends.mha.get_fastpath_enabled(),
        torch.distributions.Normal(0, -1).scale.item(),
    )
"""
CHECKS = [line[4:].partition("(")[0] for line in SCRIPT.splitlines() if line.startswith("def ") and "(model)" in line]


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transport")
    (folder / "library.py").write_text(LIBRARY)
    warm = "from hogwild.runtime.process.launcher import fork_server\nfrom hogwild.worker import WORKER_MODULES\n"
    text = f"{warm}(server := fork_server(1, WORKER_MODULES)).__enter__()\n{SCRIPT}"
    return Program(script(folder, text)).finish(code=None)


@pytest.mark.parametrize("name", CHECKS)
def test_it_arrives_in_every_mode(name, output):
    assert name in output.splitlines(), output


def test_a_worker_that_imports_the_script_starts_no_run(tmp_path):
    text = """
        import torch, toys
        print("top level", flush=True)
        toys.train(toys.mlp(), loss=lambda model, batch: __import__("script"), workers=1)
    """
    output = Program(script(tmp_path, text)).finish(1)
    assert output.count("top level\n") == 2 and "script.py, whose top level starts a run again" in output
    assert 'if __name__ == "__main__":' in output
