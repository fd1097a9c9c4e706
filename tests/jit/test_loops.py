"""Loops with and without `jit` leave the same behind."""

import contextvars
import copy
import math
import multiprocessing
import pickle
import random
import resource
import threading
import time
import types
import weakref

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

import hogwild
from hogwild.jit import seams
from hogwild.jit.update.fused_groups import GroupUpdate
from hogwild.runtime import nested

pytestmark = pytest.mark.filterwarnings("error::hogwild.SlowStepWarning")
SETTINGS = types.ModuleType("settings_of_a_user")
SCALE = contextvars.ContextVar("scale")


class World:
    """All that a step may use. Its methods below are the steps."""

    def __init__(self, optimizer=torch.optim.SGD):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        self.model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 3))
        self.model[0].bias.requires_grad_(False)  # Adam would blow up the rounding in its gradient
        self.average = copy.deepcopy(self.model).requires_grad_(False)
        self.optimizer = optimizer(self.model.parameters(), lr=0.02)
        self.scheduler = lr_scheduler.OneCycleLR(self.optimizer, 0.03, 500, cycle_momentum=False)
        self.other = torch.optim.Adam(self.model[4].parameters(), 0.01)
        self.generator = np.random.default_rng(0)
        self.count, self.total, self.weight, self.hidden, self.last, self.losses = 0, 0.0, 1.0, None, None, []
        self.model[4].weight.mask = torch.ones(3, 16)
        self.table = {"scale": [1.0]}
        self.array = np.ones(3, np.float32)
        self.reference = weakref.ref(self.average)
        self.average.gain = SETTINGS.GAIN = 1.0
        SCALE.set(1.0)

    def state(self):
        optimizers = [optimizer.state_dict()["state"] for optimizer in (self.optimizer, self.other)]
        return {
            "weights": [self.model.state_dict(), self.average.state_dict(), optimizers],
            "gradients": [parameter.grad for parameter in self.model.parameters()],
            "numbers": [
                self.count,
                self.total,
                self.losses,
                self.optimizer.param_groups[0]["lr"],
                self.scheduler.last_epoch,
            ],
            "tensors": [self.hidden, self.last and self.last.loc],
            "draws": [torch.get_rng_state(), np.random.rand(), random.random(), self.generator.random()],
        }

    def learn(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss

    def loss(self, x, y):
        return F.cross_entropy(self.model(x), y)

    def clipped(self, x, y):
        self.optimizer.zero_grad(set_to_none=False)
        loss = self.loss(x, y)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)
        self.optimizer.step()
        self.scheduler.step()
        return {"loss": loss, "norm": norm, "rate": self.scheduler.get_last_lr()[0]}

    def two_optimizers(self, x, y):
        first = self.learn(self.loss(x, y))
        self.other.zero_grad()
        self.loss(x.flip(0), y).backward()
        self.other.step()
        return first.item()

    def accumulating(self, x, y):
        (self.loss(x, y) / 3).backward()
        self.count += 1
        if self.count % 3 == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def averaging(self, x, y):
        self.learn(self.loss(x, y))
        for mean, weight in zip(self.average.parameters(), self.model.parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.1)

    def acting(self, x, y):
        with torch.inference_mode():
            return torch.distributions.Categorical(logits=self.model(x)).sample(), x[0]

    def counting(self, x, y):
        loss = self.learn(self.loss(x, y))
        self.total += float(loss) / len(x)
        self.losses.append(loss.item())
        return int((y == 0).sum())

    def own_schedule(self, x, y):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = 0.02 * min(1, self.count / 12) * (1 + math.cos(self.count / 9))
        return self.learn(self.loss(x / np.exp(self.count / 99), y))

    def drawing(self, x, y):
        share = np.random.beta(1, 1) + random.uniform(0, 0.1) + self.generator.normal() / 10
        return self.learn(self.loss(share * x + (1 - share) * x[torch.randperm(len(x))], y))

    def carrying(self, x, y):
        scores = self.model(x) + (0 if self.hidden is None else self.hidden.detach())
        self.hidden = scores.tanh()
        self.last = torch.distributions.Normal(scores, 1.0)
        return self.learn(F.cross_entropy(scores, y))

    def masking(self, x, y):
        assert (y >= 0).all()
        is_kept = torch.arange(len(y)) >= (y[0] > 0)
        return self.learn(self.loss(x[is_kept], y[is_kept.nonzero()[:, 0]]))

    def branching_late(self, x, y):
        loss = self.learn(self.loss(x, y))
        self.scheduler.step()
        return loss.detach() * 2 if y[0] == 0 else -loss.detach()

    def changing_its_batch(self, x, y):
        x.mul_(0.5).requires_grad_()
        [slope] = torch.autograd.grad(self.model(x).square().sum(), x, create_graph=True)
        return self.learn(slope.square().mean() / 99)

    def indexing_by_a_list(self, x, y):
        rows = [label.clamp(max=1) for label in y[:1]]
        return self.learn(
            self.loss(x, y) + self.model[4].weight[rows, :].sum() / torch.FloatTensor([y[0].clamp(1, 1)])[0]
        )

    def reading_settings(self, x, y):
        gain = self.weight * self.table["scale"][0] * getattr(SETTINGS, "GA" + str.upper("in")) * self.reference().gain
        penalty = (self.model[4].weight * self.model[4].weight.mask).square().sum() * SCALE.get()
        return self.learn(F.cross_entropy(self.model(x), y, torch.from_numpy(self.array)) * gain + 0.01 * penalty)


STEPS = [name for name in vars(World) if not name.startswith("_") and name not in ("state", "learn", "loss")]
CHANGES = [
    lambda world: setattr(world, "weight", world.weight * 0.9),
    lambda world: world.table["scale"].__setitem__(0, random.random()),
    lambda world: setattr(SETTINGS, "GAIN", random.random()),
    lambda world: setattr(world.average, "gain", random.random()),
    lambda world: SCALE.set(random.random()),
    lambda world: world.array.__setitem__(1, 2 * world.array[1]),
    lambda world: setattr(world.model[4].weight, "mask", torch.rand(3, 16)),
    lambda world: world.model.train(not world.model.training),
    lambda world: setattr(world.model[3], "p", 0.3),
    lambda world: world.model.__setitem__(2, nn.Softsign()),
    lambda world: world.model[0].weight.requires_grad_(not world.model[0].weight.requires_grad),
    lambda world: world.model[0].register_forward_hook(lambda layer, inputs, output: output * 0.9),
    lambda world: world.model[4].bias.register_hook(lambda gradient: -gradient),
    lambda world: setattr(world.model[4].weight, "data", world.model[4].weight.data * 0.9),
    lambda world: world.optimizer.param_groups[0].update(weight_decay=0.1),
    lambda world: world.optimizer.load_state_dict(copy.deepcopy(world.optimizer.state_dict())),
    lambda world: world.optimizer.zero_grad(),
    lambda world: setattr(world, "losses", []),
    lambda world: setattr(world, "hidden", None),
    lambda world: world.model.share_memory(),
]


def run(name, wrap, calls=40, changes=(), optimizer=torch.optim.SGD):
    world = World(optimizer)
    step = wrap(getattr(world, name))
    draws = torch.Generator().manual_seed(1)
    kept = []
    for call in range(calls):
        for at, change in changes:
            if at == call:
                change(world)
        x = torch.randn(8, 6, generator=draws)
        kept.append([step(x, x[:, :3].argmax(1)), x, x.grad, world.model[4].bias.grad if call % 5 == 0 else None])
    return [kept, world.state()], step


def assert_same(ours, theirs):
    ours, theirs = (
        nested.substitute(nested.leaves(part), torch.Tensor, torch.Tensor.detach) for part in (ours, theirs)
    )
    torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("name", STEPS)
def test_a_call_has_the_effect_of_the_eager_call(name):
    ours, step = run(name, hogwild.jit)
    assert_same(ours, run(name, lambda step: step)[0])
    assert step.replayed_share >= 0.55, step.reason


@pytest.mark.filterwarnings("ignore::hogwild.SlowStepWarning")
@pytest.mark.parametrize("seed", range(30))
def test_what_changes_between_calls_holds_at_the_next(seed):
    draw = random.Random(seed)
    name = "reading_settings" if seed % 3 == 0 else draw.choice(STEPS)
    chosen = CHANGES[seed // 3 * 2 :][:2] if seed % 3 == 0 else draw.sample(CHANGES, 2)
    options = {"calls": 24, "changes": [(draw.randrange(4, 22), change) for change in chosen * 2]}
    options["optimizer"] = draw.choice([torch.optim.SGD, torch.optim.Adam, torch.optim.NAdam, hogwild.optim.RMSprop])
    ours, step = run(name, hogwild.jit, **options)
    assert_same(ours, run(name, lambda step: step, **options)[0])
    assert step.replayed_share > 0.2, step.reason


class Signed(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                state = self.state[parameter]
                state["count"] = state.get("count", 0) + 1
                parameter.add_(parameter.grad.tanh(), alpha=-self.param_groups[0]["lr"] / math.sqrt(state["count"]))


@pytest.mark.skipif(torch.__version__ < "2.10", reason="an older torch takes nothing but a number as `alpha`")
def test_the_users_own_optimizer_is_recorded_too():
    ours, step = run("clipped", hogwild.jit, optimizer=Signed)
    assert_same(ours, run("clipped", lambda step: step, optimizer=Signed)[0])
    assert step.replayed_share > 0.8, step.reason


def test_a_number_that_changes_causes_no_new_recording():
    step = hogwild.jit(lambda x, weight, shift=0: x * weight + shift)
    for call in range(50):
        assert step(torch.ones(2), call / 4, shift=call).tolist() == [1.25 * call] * 2
    assert step.replayed_share == 0.96 and step.reason is None


def test_a_function_that_looks_at_a_numbers_type_is_not_fooled():
    step = hogwild.jit(lambda x, weight: x * weight if type(weight) is float else x)
    with pytest.warns(hogwild.SlowStepWarning):
        assert [step(torch.ones(()), float(call)).item() for call in range(9)] == list(range(9))


def test_an_argument_that_shares_memory_with_what_the_call_changes():
    state = torch.zeros(4)

    @hogwild.jit
    def step(x):
        state.add_(1)
        return x + 0

    assert [step(state[:2] if call > 5 else torch.zeros(2))[0].item() for call in range(9)] == [0] * 6 + [7, 8, 9]


def test_assignments_inside_an_argument_reach_the_caller():
    @hogwild.jit
    def step(batch):
        batch["x"] = batch.pop("raw") * 2

    for call in range(6):
        batch = {"raw": torch.tensor(call)}
        step(batch)
        assert batch == {"x": 2 * call}
    assert step.replayed_share > 0.5


@pytest.mark.parametrize(
    ("effect", "cause"),
    [
        (lambda world, x: print("row"), r"print\(\) at .*test_loops.py, line"),
        (lambda world, x: time.time(), r"time\(\)"),
        (lambda world, x: next(world.iterator), "`.*iterator`, which is an iterator"),
        (lambda world, x: world.large.sum(), "a large array.*make it a tensor"),
        (lambda world, x: world.seen.add(len(world.seen)), "changes `.*seen`"),
        (lambda world, x: setattr(world.model[0].weight, "data", world.model[0].weight.data + 1), r"\.data.*copy_"),
        (lambda world, x: setattr(world, "hidden", world.model(x)), "could still be run backward"),
        (lambda world, x: torch.manual_seed(1), "generator"),
        (lambda world, x: np.random.permutation(4), "draw with torch"),
        (lambda world, x: x.sum().tolist(), "value that keeps changing at .*test_loops.py, line"),
    ],
)
def test_what_cannot_be_replayed_runs_eagerly_with_one_warning(effect, cause, capsys):
    def run(wrap):
        world = World()
        world.iterator, world.large, world.seen = iter(range(99)), np.ones(100_000), set()
        step = wrap(lambda x: (effect(world, x), world.learn(world.loss(x, x[:, :3].argmax(1))))[1])
        for x in torch.randn(60, 8, 6):
            step(x)
        return [world.state(), next(world.iterator), len(world.seen), capsys.readouterr().out.count("row")], step

    with pytest.warns(hogwild.SlowStepWarning, match=cause) as caught:
        ours, step = run(hogwild.jit)
    assert len(caught) == 1 and step.replayed_share < 0.05 and step.reason
    assert_same(ours, run(lambda step: step)[0])
    with pytest.raises(ValueError, match=f"strict=True, but.*{cause}"):
        run(hogwild.jit(strict=True))


def test_a_bad_call_raises_torchs_error_and_counts_once():
    def run(wrap):
        world = World()
        step = wrap(world.two_optimizers)
        for call in range(12):
            try:
                step(torch.randn(8, 6), torch.full((8,), 7 if call == 8 else 1))
            except IndexError as error:
                world.losses.append(len(str(error)))
        return world.state(), step

    ours, step = run(hogwild.jit)
    assert_same(ours, run(lambda step: step)[0])
    assert step.replayed_share == 0.75


def test_a_later_mismatch_names_the_calls_that_it_may_have_touched():
    hidden = [1.0]
    step = hogwild.jit(lambda x: x * hidden[0])
    for _ in range(8):
        step(torch.ones(2))
    recording = step._thread.replayer.latest
    recording.changes = list  # as if it read something that no guard covers
    hidden[0] = 2.0
    with pytest.warns(UserWarning) as caught:
        results = [step(torch.ones(2))[0].item() for _ in range(30)]
    assert "Calls 4 to 32 of the step may have been affected" in str(caught[0].message) and results[-1] == 2


def test_a_wrong_update_is_never_used(monkeypatch):
    update = GroupUpdate.__call__
    monkeypatch.setattr(GroupUpdate, "__call__", lambda *arguments: update(*arguments[:-1], 2.0))
    ours, step = run("clipped", hogwild.jit)
    assert_same(ours, run("clipped", lambda step: step)[0])
    assert step.replayed_share > 0.9


def test_a_check_copies_only_the_rows_of_a_large_table():
    table = nn.Embedding.from_pretrained(torch.ones(500_000, 100), freeze=False, sparse=True).share_memory()
    optimizer = torch.optim.SGD(table.parameters(), 1)

    @hogwild.jit
    def step(ids):
        optimizer.zero_grad()
        table(ids).sum().backward()
        optimizer.step()

    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(5):
        step(torch.tensor([5, 499_999, 5]))
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 20_000  # the table has 49,000 pages
    assert table.weight[[5, 6, 499_999], 0].tolist() == [-9, 1, -4] and step.replayed_share == 0.6


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4, 20_000))

    @hogwild.jit
    def step(self, optimizer, row):
        optimizer.zero_grad()
        self.weight[row].sum().neg().backward()
        optimizer.step()

    def count(self, row, wait=lambda: None):
        optimizer = torch.optim.SGD(self.parameters(), 1)
        wait()
        for _ in range(300):
            self.step(optimizer, torch.tensor([row]))
        assert self.step.replayed_share > 0.9


@hogwild.jit
def doubled(x):
    return 2 * x


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_it_can_be_pickled_and_nested(pickler):
    inner = pickle.loads(pickler.dumps(doubled))
    outer = hogwild.jit(lambda x: inner(x) + doubled(x))
    assert [outer(torch.tensor(call)).item() for call in range(6)] == [4 * call for call in range(6)]
    assert outer.replayed_share > 0.5 and inner.__name__ == "doubled"
    assert pickle.loads(cloudpickle.dumps(outer))(torch.tensor(1)) == 4


def test_threads_share_a_function():
    models = [Counter() for _ in range(3)]
    barrier = threading.Barrier(3)
    workers = [threading.Thread(target=model.count, args=(row, barrier.wait)) for row, model in enumerate(models)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [model.weight.mean(1).tolist() for model in models] == (300 * torch.eye(4)[:3]).tolist()


def count_in_child(model, row, barrier):
    torch.set_num_threads(1)
    model.count(row, barrier.wait)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_processes_erase_no_update():
    """Two writes to one number at the same instant may lose one. Writing back stale weights would lose half."""
    Counter().count(0)  # it starts the kernels' threads, which the children lack
    context = multiprocessing.get_context("fork")
    model, barrier = Counter().share_memory(), context.Barrier(2)
    children = [context.Process(target=count_in_child, args=(model, row, barrier)) for row in range(2)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0] and model.weight[:2].mean(1).min() > 240


def test_a_conjugate_argument_counts_by_its_values():
    step = hogwild.jit(lambda x: x * 2)
    for call in range(8):
        x = torch.randn(3, dtype=torch.complex64)
        x = x.conj() if call > 5 else x
        torch.testing.assert_close(step(x), x * 2)
    assert step.replayed_share == 0.75


def test_a_data_set_beside_the_model_is_not_guarded():
    """Also where the first rehearsal fails on the stand-in for a number."""
    job = types.SimpleNamespace(data=[(torch.randn(3), torch.randn(3)) for _ in range(40)], weight=torch.randn(3))
    step = hogwild.jit(lambda x, count: (x.data * job.weight).expand(torch.Size([count]) + x.shape).sum())
    for call in range(20):
        job.data[call] = job.data[-1]
        torch.testing.assert_close(step(job.data[call][0], 2), 2 * job.data[-1][0] @ job.weight)
    assert step.replayed_share == 0.9


def test_arguments_whose_form_never_repeats_cost_no_rehearsal():
    calls = []

    def total(numbers):
        calls.append(seams.this_thread.rehearsal)
        return torch.tensor(numbers).sum()

    step = hogwild.jit(total)
    with pytest.warns(hogwild.SlowStepWarning, match="seldom repeat"):
        assert [step([1] * count) for count in range(900, 960)] == list(range(900, 960))
    assert not step._thread.replayer.operations and calls == [None] * 60
