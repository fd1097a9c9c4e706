"""The gate's states, with a speed-up that does nothing."""

import pytest
from toys import Program, script

from hogwild.jit.refusal import Refusal
from hogwild.verify.gate import Candidate, Gate


class Idle(Candidate):
    """Both the speed-up and its candidate. A batch is its own kind, and what is seen is the step's number."""

    def __init__(self):
        self.prepared = []
        self.checked = []
        self.changed = None
        self.error = None

    def kind_of(self, batch):
        return batch

    def prepare(self, seen):
        self.prepared.append(seen)
        return self

    def check(self, candidate, seen):
        self.checked.append(seen)
        if self.error:
            raise self.error

    def change(self, thorough):
        return self.changed

    def bind(self):
        return print


def trusted_steps(gate, steps, kind=lambda step: 0):
    return [step for step in steps if gate.source_for(kind(step), step, step, lambda step=step: step)]


def test_checks_grow_rarer():
    idle = Idle()
    assert len(trusted_steps(Gate("", lambda: idle), range(10_000))) == 10_000
    assert idle.checked == [0, 32, 512, 2048, 8192]


def test_rare_kinds_stay_eager_and_common_ones_are_bounded():
    idle = Idle()
    trusted_steps(Gate("", lambda: idle), range(20_000), lambda step: step % 500)
    assert len(idle.prepared) == 4
    idle.prepared.clear()
    trusted_steps(Gate("", lambda: idle), range(5000), lambda step: step % 20)
    assert len(idle.prepared) == 20


def test_what_keeps_changing_is_prepared_ever_more_rarely():
    idle = Idle()
    idle.changed = "`model.scale`"
    gate = Gate("", lambda: idle)
    trusted_steps(gate, range(10_000))
    assert len(idle.prepared) < 16 and gate.reason == "`model.scale` keeps changing"


@pytest.mark.parametrize(("final", "trusted"), [(True, []), (False, [32, 33])])
def test_only_a_passing_refusal_is_tried_again(final, trusted):
    idle = Idle()
    idle.error = Refusal("no", final=final)
    gate = Gate("", lambda: idle)
    assert not trusted_steps(gate, range(5))
    idle.error = None
    assert trusted_steps(gate, range(5, 34)) == trusted


DROPPED = """
import torch, toys
del torch._C._ExcludeDispatchKeyGuard
model = toys.mlp(torch.nn.Mish())
expected = toys.serial(model, toys.in_order(toys.blobs(), 8, 4))
toys.train(model, workers=0, optimizer=toys.sgd, batch_size=8, shuffle=False, epochs=4, progress=True)
toys.assert_same(model, expected)
"""


def test_a_private_name_that_torch_has_dropped_costs_one_speed_up(tmp_path):
    output = Program(script(tmp_path, DROPPED)).finish()
    assert (
        ", fused optimizer." in output and "it needs something that this version" in output.partition("No replayed")[2]
    )
