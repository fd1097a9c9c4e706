"""Programs and files that were written for a release keep working.

Commit 4f88a61 wrote the files in `fixtures/release-0.1.0`. Never write them again.
"""

import inspect
import json
import operator

import pytest
import torch
from toys import FIXTURES, Program

import hogwild
from hogwild.cli import flags

RELEASE = FIXTURES / "release-0.1.0"
INTERFACE = json.loads((RELEASE / "interface.json").read_text())
CHANGED = {("train", "threads"): "None"}
"""Defaults that CHANGELOG.md names."""


@pytest.fixture
def stored():
    return torch.load(RELEASE / "objects.pt", weights_only=False)


@pytest.mark.parametrize("name", INTERFACE["signatures"])
def test_a_released_call_means_the_same(name):
    released = INTERFACE["signatures"][name]
    today = inspect.signature(operator.attrgetter(name)(hogwild)).parameters
    for place, (parameter, kind, default) in enumerate(released):
        assert today[parameter].kind.name == kind
        assert default is None or repr(today[parameter].default) == CHANGED.get((name, parameter), default)
        assert kind == "KEYWORD_ONLY" or list(today)[place] == parameter
    new = today.keys() - {parameter for parameter, _, _ in released}
    assert all(today[parameter].default is not inspect.Parameter.empty for parameter in new)


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_the_released_flags_remain(command):
    today = {flag for action in flags.parsers()[1][command]._actions for flag in action.option_strings}
    assert set(INTERFACE["flags"][command]) <= today


def test_a_released_result_with_its_ensemble(stored):
    result = stored["result"]
    assert type(result) is hogwild.Result and type(result.model) is hogwild.Ensemble and result.steps == 3
    torch.testing.assert_close(result.model(stored["inputs"]), stored["outputs"])
    last = result.history[-1]
    assert last == hogwild.Evaluation(3, 36, last.seconds, {**last.metrics, **stored["accuracy"](result.model)})
    assert stored["worker"] == hogwild.Worker(1, 2, 0, 3, 4)
    assert type(stored["error"]) is hogwild.WorkerError and stored["error"].exitcode == -9


@pytest.mark.parametrize("name", ["Adam", "Adagrad", "RowAdagrad", "RMSprop"])
def test_a_released_optimizer_takes_the_same_next_step(name, stored):
    optimizer, expected = stored["optimizers"][name]
    [weight] = optimizer.param_groups[0]["params"]
    weight.grad = weight.detach().sin()
    optimizer.step()
    assert type(optimizer) is getattr(hogwild.optim, name)
    torch.testing.assert_close(weight.detach(), expected)


def test_a_pickle_opens_before_hogwild_is_imported_and_the_console_script_is_where_it_was():
    code = f"import torch; print(len(torch.load({str(RELEASE / 'objects.pt')!r}, weights_only=False)['result'].model))"
    assert Program("-c", f"{code}; from hogwild.cli import main; main(['--version'])").finish().startswith("2\nhogwild")


def test_the_pickles_of_release_0_2_0():
    stored = torch.load(FIXTURES / "release-0.2.0/objects.pt", weights_only=False)
    result = stored["result"]
    torch.testing.assert_close(result.model(stored["inputs"]), stored["outputs"])
    assert result.best is None and len(result.history) == 2 and type(stored["optimizer"]) is hogwild.optim.Adam
    assert all(0 <= stored[name](result.model)["accuracy"] <= 1 for name in ("accuracy", "dataset accuracy"))
