"""With `workers` left out, as many train at once as the measured harm of staleness allows."""

import collections
import random
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset, get_worker_info
from toys import Notes, blobs, classify, first_time, in_order, mlp, serial, train

import hogwild
from hogwild.scheduling.findings import Harm
from hogwild.scheduling.worker_count import WorkerCount

pytestmark = pytest.mark.usefixtures("four_cpus")


def fed(count, harm_of_one, samples, steps=10_000, rate=0.1):
    for _ in range(samples):
        lag = max(1, count.count - 1)
        count.add(Harm(steps, lag, harm_of_one * lag**1.5, 0.0, 1.0, rate, 1.0))
    return count.count


def test_the_count_grows_as_the_harm_allows_and_falls_at_once():
    count = WorkerCount(64)
    assert fed(count, 0.001, 1) == 1 and fed(count, 0.001, 1) == 4 and 40 < fed(count, 0.001, 20) < 64
    assert fed(count, 0.1, 1) < 8 and fed(count, 0.1, 8) == 3 and fed(count, 1.0, 4) == 1
    assert fed(WorkerCount(64), 0.0, 20) == 64 and fed(WorkerCount(64), 0.0, 20, steps=16) == 4


def test_a_higher_learning_rate_lowers_the_count_before_any_sample():
    count = WorkerCount(16)
    fed(count, 0.0, 8)
    count.note_rate(0.19)
    assert count.count == 16
    count.note_rate(0.4)
    assert count.count == 4


def test_harmless_samples_right_after_a_jump_of_the_rate_win_no_worker():
    count = WorkerCount(16)
    fed(count, 0.001, 12)
    count.note_rate(50)
    assert fed(count, 0.0, 12, rate=50) == 1 and fed(count, 0.0, 4, steps=10_100, rate=50) > 1


def squared_error(model, batch):
    return (model(batch[0]) - batch[0][:, :1] * batch[0][:, 1:2]).square().mean()


def overlapping(model, batch):
    loss = squared_error(model, batch)
    time.sleep(0.001)
    return loss


def regressor():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))


def with_momentum(params):
    return torch.optim.SGD(params, 0.05, 0.9)


def test_a_rate_that_a_plain_loop_just_bears_is_safe(capsys):
    data = blobs(32_000)
    expected = squared_error(serial(regressor(), in_order(data, 64), with_momentum, squared_error), data)
    options = {"optimizer": with_momentum, "shuffle": False, "progress": True}
    result = train(regressor(), data, overlapping, workers=None, **options)
    assert squared_error(result.model, data) < max(0.1, 2 * expected) and result.workers < 3
    assert "of 4 possible workers trained" in capsys.readouterr().out


def test_a_given_number_that_makes_the_loss_rise_is_named_as_the_likely_cause():
    def rising(model, batch):
        return classify(model, batch) * (1 + hogwild.current_worker().step)

    with pytest.warns(UserWarning, match="With 3 workers, staleness is the likely cause"):
        assert train(mlp(), loss=rising, workers=3, steps=60).workers == 3
    with pytest.raises(hogwild.WorkerError, match="staleness is the likely cause"):
        train(mlp(), loss=lambda model, batch: classify(model, batch) / 0)


def table_loss(model, batch):
    time.sleep(0.001)
    return (model(batch[0]) - 1).square().mean()


def test_a_sparse_model_takes_every_cpu():
    model = nn.Embedding(100_000, 4, sparse=True)
    assert train(model, (torch.arange(100_000),), table_loss, workers=None).workers > 3.5


@pytest.mark.parametrize("has_slow_worker", [False, True])
def test_a_rate_that_jumps_gives_workers_back(has_slow_worker, monkeypatch, tmp_path):
    monkeypatch.setattr("hogwild.driver.supervisor.PAUSE_PATIENCE_SECONDS", 0.2 if has_slow_worker else 5)

    def loss(model, batch):
        worker = hogwild.current_worker()
        if has_slow_worker and worker.rank == 1 and worker.step >= 400 and first_time(tmp_path / "slept"):
            time.sleep(1.5)
        return {"loss": overlapping(model, batch), "rank": hogwild.current_worker().rank}

    options = {"schedule": lambda progress: 0.002 if progress < 0.5 else 1, "eval_every": "400 steps"}
    result = train(regressor(), blobs(51_200), loss, optimizer=with_momentum, workers=None, **options)
    early, late = (evaluation.train for evaluation in result.history)
    assert early["rank"] > 0.7 > late["rank"] and late["loss"] < early["loss"]


def test_a_worker_that_joins_has_the_optimizer_state_and_one_that_is_not_needed_never_starts(tmp_path):
    def step(model, batch, optimizer):
        notes.add([hogwild.current_worker().rank, bool(optimizer.state)])
        optimizer.zero_grad()
        classify(model, batch).backward()
        optimizer.step()

    def optimizer(params):
        started.add(1)
        return torch.optim.Adam(params, rate)

    notes, started, rate = Notes(tmp_path), Notes(tmp_path), 1e-4
    train(mlp(), loss=None, step=step, optimizer=optimizer, workers=None, batch_size=8, steps=400)
    assert len({rank for rank, _ in notes.read()}) > 1 and [has for _, has in notes.read()].count(False) == 1
    started = Notes(tmp_path)
    train(mlp(), loss=None, step=step, optimizer=optimizer, workers=None, steps=1)
    assert len(started.read()) == 1


class Shuffling(IterableDataset):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(203), 203))


class Splitting(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return iter(range(info.id, 203, info.num_workers))


STREAMS = {
    "a function": lambda: lambda worker: [(part,) for part in torch.arange(worker.rank, 203, worker.count).split(4)],
    "one sequence": lambda: DataLoader(Shuffling(), 4),
    "a dataset that splits itself": lambda: DataLoader(Splitting(), 4),
    "a sampler": lambda: DataLoader(TensorDataset(torch.arange(203)), 4, sampler=SubsetRandomSampler(range(203))),
}


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("allowed", ["many", "one at a time", "one writer"])
def test_every_share_of_a_stream_is_trained_across_a_resume(stream, allowed, tmp_path):
    def loss(model, batch):
        samples = batch if isinstance(batch, torch.Tensor) else batch[0]
        notes.add([[hogwild.current_worker().epoch, sample] for sample in samples.tolist()])
        if allowed == "one writer":
            model.seen += len(samples)
        return model.weight.square().sum()

    def optimizer(params):
        return torch.optim.SGD(params, 1e-4 if allowed == "many" else 0.99)

    notes = Notes(tmp_path)
    options = {"workers": None, "optimizer": optimizer, "run_dir": tmp_path / "run", "resume": True, "epochs": 3}
    for steps in (70, None):
        model = nn.Linear(1, 1)
        model.seen = 0
        result = train(model, STREAMS[stream](), loss, steps=steps, **options)
    assert sorted(notes.flat()) == [[epoch, sample] for epoch in range(3) for sample in range(203)]
    assert (result.workers > 1) == (allowed == "many") and model.seen == (609 if allowed == "one writer" else 0)


def test_endless_streams_get_equal_parts_of_the_steps(tmp_path):
    def data(worker):
        while True:
            yield (torch.tensor([worker.rank]),)

    def loss(model, batch):
        notes.add(batch[0].tolist())
        return model.weight.square().sum()

    notes = Notes(tmp_path)
    result = train(
        nn.Linear(1, 1), data, loss, optimizer=lambda own: torch.optim.SGD(own, 0.99), workers=None, steps=200
    )
    counts = collections.Counter(notes.flat())
    assert result.workers == 1 and sorted(counts) == [0, 1, 2, 3] and min(counts.values()) >= 25


@pytest.mark.parametrize(
    ("options", "workers", "line"),
    [
        ({"mode": "independent"}, 4, "Chose 4 workers for 4 CPUs, since each member"),
        ({"steps": 1}, 1, "One of 4 possible workers trained at a time, since the run was too short"),
        ({"workers": 3}, 3, "3 workers, "),
    ],
)
def test_the_summary_and_the_result_say_how_many_trained(options, workers, line, capsys):
    result = train(mlp, batch_size=4, progress=True, **{"workers": None, **options})
    assert result.workers == workers and line in capsys.readouterr().out


def test_workers_that_compute_their_order_train_each_sample_once_across_a_resume(monkeypatch, tmp_path):
    monkeypatch.setattr("hogwild.strategies.base._LARGEST_STORED_ORDER", 10)
    notes = Notes(tmp_path)
    options = {"batch_size": 7, "run_dir": tmp_path / "run", "resume": True}
    train(mlp(), (torch.arange(103),), notes.loss, steps=6, **options)
    train(mlp(), (torch.arange(103),), notes.loss, workers=1, epochs=1, **options)
    assert sorted(notes.flat()) == list(range(103)) != notes.flat()


def test_a_sequence_that_is_resumed_with_another_batch_size_starts_its_epoch_again(tmp_path):
    def run(batch_size, **limit):
        loader = DataLoader(TensorDataset(torch.arange(203)), batch_size, sampler=list(range(203)))
        train(mlp(), loader, notes.loss, workers=None, run_dir=tmp_path / "run", resume=True, **limit)

    notes = Notes(tmp_path)
    run(4, steps=10)
    run(8, epochs=1)
    assert sorted(notes.flat()[40:]) == list(range(203))


def test_one_worker_takes_the_last_steps_of_a_dense_model():
    def loss(model, batch):
        return {"loss": overlapping(model, batch), "rank": hogwild.current_worker().rank}

    options = {"optimizer": lambda params: torch.optim.SGD(params, 1e-3), "steps": 400, "eval_every": "385 steps"}
    racing, last = train(regressor(), blobs(640), loss, workers=None, **options).history
    assert racing.train["rank"] > 0.5 and last.train["rank"] == 0
