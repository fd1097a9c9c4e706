"""State outside the shared weights comes back from a sole writer, and is named where each worker keeps its own."""

import collections
import copy
import dataclasses
import enum

import numpy as np
import pytest
import torch
from torch import nn
from toys import assert_same, blobs, classify, in_order, mlp, serial, sgd, train

import hogwild

IN_ORDER = {"batch_size": 8, "shuffle": False, "optimizer": sgd}


class Phase(enum.Enum):
    EARLY = 1
    LATE = 2


@dataclasses.dataclass
class Meter:
    total: float = 0.0


class Keeping(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.seen, self.by_class, self.recent = 0, collections.Counter(), collections.deque(maxlen=3)
        self.sums, self.meter, self.phase, self.made = np.zeros(6), Meter(), Phase.EARLY, None
        self.visits = torch.zeros(())

    def state(self):
        plain = self.seen, self.by_class, self.recent, self.meter, self.phase, self.made
        return plain, self.sums.tolist(), self.visits.item()


def keeping_loss(model, batch):
    model.seen += len(batch[1])
    model.by_class.update(batch[1].tolist())
    model.recent.append(int(batch[1][0]))
    model.sums += batch[0].sum(0).numpy()
    model.meter.total += 1
    model.visits += 1
    model.phase = Phase.LATE
    model.made = Meter(model.seen)
    return classify(model, batch)


@pytest.mark.parametrize("options", [{"workers": 1}, {"mode": "sync"}, {"mode": "independent", "members": 2}], ids=str)
def test_all_that_a_plain_loop_leaves_in_the_model_comes_back_also_after_a_resume(options, tmp_path):
    expected = serial(Keeping(), in_order(blobs(), 8, 2), loss=keeping_loss)
    for epochs in (1, 2):
        result = train(Keeping, loss=keeping_loss, epochs=epochs, run_dir=tmp_path, resume=True, **IN_ORDER, **options)
    model = result.model[1] if "members" in options else result.model
    assert model.state() == expected.state()


def add_to_tensor(model, batch):
    model.total = getattr(model, "total", torch.zeros(())) + batch[0].sum()


def number_words(model, batch):
    for word in map(str, batch[0][:, 0].tolist()):
        vars(model).setdefault("words", {}).setdefault(word, len(vars(model)["words"]))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("seen", lambda model, batch: setattr(model, "seen", model.seen + 1)),
        ("by_class", lambda model, batch: model.by_class.update(batch[1].tolist())),
        ("meter.total", lambda model, batch: setattr(model.meter, "total", model.meter.total + 0.5)),
        ("total", add_to_tensor),
        ("words", number_words),
    ],
)
def test_what_each_of_a_given_number_of_workers_carries_is_named(name, change):
    def loss(model, batch):
        change(model, batch)
        return classify(model, batch)

    with pytest.warns(UserWarning, match=f"carries `model.{name}"):
        train(Keeping(), loss=loss, batch_size=8, steps=20)


class Replay:
    def __init__(self):
        self.rows, self.count = torch.zeros(5, 6), 0

    def add(self, row):
        self.rows[self.count % 5] = row
        self.count += 1

    def sample(self):
        return self.rows


class Harmless(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.cache, self.replay, self.hidden = nn.GRUCell(6, 3), {}, Replay(), None

    def forward(self, inputs):
        self.size, self.last = len(inputs), float(inputs[0, 0])
        self.replay.add(inputs[0])
        self.scores = self.cell(inputs * self.cache.setdefault(len(inputs), torch.ones(6)), self.hidden)
        self.hidden = self.scores.detach()
        return self.scores


@pytest.mark.filterwarnings("ignore:each step carries")
def test_stashes_caches_hidden_states_and_replay_buffers_keep_training():
    scratch = torch.zeros(8, 6)

    def loss(model, batch):
        return classify(model, (scratch.copy_(batch[0]), batch[1]))

    result = train(Harmless(), loss=loss, batch_size=8, steps=60)
    assert result.steps == 60 and result.model.size == 8


def averaging(kind, model):
    kept = {"module": torch.optim.swa_utils.AveragedModel(model), "rebound": model[0].weight.detach().clone()}

    def step(model, batch, optimizer):
        optimizer.zero_grad()
        classify(model, batch).backward()
        optimizer.step()
        if kind == "module":
            kept["module"].update_parameters(model)
        else:
            kept[kind] = 0.9 * kept.get(kind, 0) + 0.1 * model[0].weight.detach()

    return step, lambda: kept["module"].module[0].weight if kind == "module" else kept[kind]


@pytest.mark.parametrize("kind", ["module", "rebound", "made at the first step"])
def test_an_average_beside_the_model_reaches_the_caller_and_the_evaluator_or_is_named(kind, tmp_path):
    start = mlp()
    step, expected = averaging(kind, plain := copy.deepcopy(start))
    optimizer = sgd(plain.parameters())
    for batch in in_order(blobs(), 8, 2):
        step(plain, batch, optimizer)
    for epochs in (1, 2):
        step, average = averaging(kind, model := copy.deepcopy(start))
        options = {"step": step, "evaluate": lambda _, average=average: {"sum": average().sum()}, **IN_ORDER}
        result = train(model, loss=None, workers=1, epochs=epochs, run_dir=tmp_path, resume=True, **options)
    torch.testing.assert_close(average(), expected())
    assert result.history[-1].metrics["sum"] == pytest.approx(expected().sum().item(), abs=1e-4)
    with pytest.warns(UserWarning, match="carries `step.kept"):
        train(model, loss=None, epochs=3, **options)


def test_timed_evaluations_see_the_attributes_of_their_own_step():
    def loss(model, batch):
        model.seen += 1
        return classify(model, batch)

    def evaluate(model):
        return {"seen": model.seen}

    result = train(Keeping(), loss=loss, workers=1, seconds=1, eval_every=0.1, evaluate=evaluate)
    assert len(result.history) > 2 and all(own.metrics["seen"] == own.step for own in result.history)


def test_patience_takes_attributes_back_too():
    options = {"evaluate": lambda model: {"error": abs(model.seen - 192)}, "minimize": "error", "patience": 2}
    result = train(Keeping(), loss=keeping_loss, workers=1, epochs=9, **options, **IN_ORDER)
    assert (result.steps, result.model.seen, result.model.visits, result.best.step) == (48, 192, 24, 24)


@pytest.mark.parametrize("options", [{"workers": 1}, {"mode": "sync"}, {"mode": "independent"}], ids=str)
def test_a_callbacks_change_takes_effect(options):
    def change(model, settings):
        model[0].requires_grad_(True)
        model[1].negative_slope = 0.5
        model[3].bias.detach().zero_()
        settings["scale"] = 2.0

    def loss(model, batch):
        return settings["scale"] * classify(model, batch)

    def callback(evaluation):
        if evaluation.step == 12:
            change(model, settings)

    model, settings = mlp(nn.LeakyReLU()), {"scale": 1.0}
    model[0].requires_grad_(False)
    expected = copy.deepcopy(model)
    optimizer = sgd(expected.parameters())
    for step, batch in enumerate(in_order(blobs(), 8, 2)):
        if step == 12:
            change(expected, settings)
        optimizer.zero_grad()
        loss(expected, batch).backward()
        optimizer.step()
    settings["scale"] = 1.0
    given = [model] if options.get("mode") == "independent" else model
    train(given, loss=loss, epochs=2, eval_every="epoch", callback=callback, **options, **IN_ORDER)
    assert_same(model, expected, 1e-4)


def test_a_hook_that_a_callback_adds_is_refused():
    model = mlp()
    with pytest.raises(RuntimeError, match="`callback` changed .* `model.0`"):
        train(model, epochs=3, eval_every="epoch", callback=lambda _: not model[0].register_forward_hook(print))


def test_a_layer_that_was_unfrozen_and_a_group_that_was_added_stay_so_after_a_resume(tmp_path):
    def step(model, batch, optimizer):
        if hogwild.current_worker().step == 3:
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.03})
        optimizer.zero_grad()
        classify(model, batch).backward()
        optimizer.step()

    def network():
        model = mlp()
        model[0].requires_grad_(False)
        return model

    options = {"loss": None, "step": step, "workers": 1, "optimizer": lambda params: hogwild.optim.Adam(params[2:])}
    for steps in (6, 12):
        resumed = train(network, steps=steps, run_dir=tmp_path, resume=True, **options).model
    assert_same(resumed, train(network, steps=12, **options).model, 0)


def test_the_hash_of_text_is_refused_and_that_of_numbers_is_not():
    with pytest.raises(hogwild.WorkerError, match=r"calls hash\(\) on text"):
        train(mlp(), loss=lambda model, batch: model[2].bias[hash(("word", 1)) % 3])
    assert train(mlp(), loss=lambda model, batch: model[2].bias[hash((4, 1)) % 3]).steps == 2


def test_a_pools_writes_come_back_unless_they_collide():
    rows = torch.zeros(8)
    with hogwild.Pool(workers=2) as pool:
        pool.map(lambda place: rows[place].add_(place).item(), range(8))
        assert rows.tolist() == list(range(8))
        with pytest.raises(RuntimeError, match="several workers changed the same entries"):
            pool.map(lambda place: rows.add_(1).sum().item(), range(8))
