"""Sparse tables in the replayed step."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from toys import assert_same, serial, train

import hogwild

OPTIMIZERS = {
    "SGD": lambda params: torch.optim.SGD(params, 0.1),
    "Adagrad": lambda params: torch.optim.Adagrad(params, 0.1),
    "ours": lambda params: hogwild.optim.Adam(params, 0.05, weight_decay=0.01, max_norm=1.5),
}


def pairs(model, batch):
    return model[1](model[0](batch[0]) * model[0](batch[1]).sum(1)).square().mean()


def negatives(model, batch):
    return F.softplus((model[0](batch[0])[:, None] * model[0](torch.randint(40, (6, 3)))).sum(2)).mean()


def bags(model, batch):
    return model[1](model[0](batch[1])).square().mean()


def ragged(model, batch):
    weights = batch[4] if model[0].mode == "sum" else None
    return model[1](model[0](batch[2], batch[3], per_sample_weights=weights)).square().mean()


CASES = {
    "used twice, padded": (lambda: nn.Embedding(50, 4, 0, sparse=True), pairs),
    "bags": (lambda: nn.EmbeddingBag(50, 4, sparse=True, padding_idx=1), bags),
    "offsets": (lambda: nn.EmbeddingBag(50, 4, sparse=True, padding_idx=2), ragged),
    "weights": (lambda: nn.EmbeddingBag(50, 4, mode="sum", sparse=True), ragged),
}


def batches():
    for step in range(14):
        draws, count = torch.Generator().manual_seed(step), 11 + 3 * step
        ids = [torch.randint(40, shape, generator=draws) for shape in ((6,), (6, 3), (count,))]
        yield *ids, torch.tensor([0, 0, 2, 5, 6, 9]), torch.rand(count, generator=draws)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("case", CASES)
def test_it_equals_the_plain_loop_and_leaves_other_rows_alone(case, optimizer, ran):
    table, loss = CASES[case]
    model, data = (
        nn.Sequential(table(), nn.Linear(4, 2)),
        [each if loss is ragged else each[:2] for each in batches()],
    )
    expected, unused = serial(model, data, OPTIMIZERS[optimizer], loss), model[0].weight[40:].clone()
    train(model, lambda worker: data, loss, optimizer=OPTIMIZERS[optimizer], workers=0, compile=True)
    assert_same(model, expected, 1e-4)
    assert ran["replayed step"] == 13 and torch.equal(model[0].weight[40:], unused)


def test_negatives_drawn_in_the_loss_and_clipping(ran):
    def run(compiled):
        options = {"optimizer": OPTIMIZERS["ours"], "workers": 0, "compile": compiled, "clip_grad_norm": 0.1}
        model = lambda: nn.Sequential(nn.Embedding(50, 4, sparse=True))  # noqa: E731
        return train(model, lambda worker: [each[:1] for each in batches()], negatives, **options).model

    assert_same(run(True), run(False), 1e-4)
    assert ran["replayed step"] == 13


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("name", hogwild.optim.__all__)
def test_max_norm_projects_only_the_rows_that_moved(name, sparse, dtype):
    tables = [
        nn.Embedding(4, 3, sparse=sparse, _weight=torch.tensor([[3], [0.1], [3], [3]], dtype=dtype).repeat(1, 3))
        for _ in range(2)
    ]
    for table, max_norm in zip(tables, (1, None), strict=True):
        optimizer = getattr(hogwild.optim, name)(table.parameters(), 0.01, max_norm=max_norm)
        table(torch.tensor([0, 1, 0])).sum().backward()
        optimizer.step()
    projected, free = (each.weight.detach() for each in tables)
    torch.testing.assert_close(projected[0], free[0] / free[0].norm())
    assert torch.equal(projected[1:], free[1:])


def test_a_large_dense_table_is_named_once(capsys):
    for sparse in (False, True):
        model = nn.Sequential(nn.Embedding(400_000, 3, sparse=sparse))
        train(model, (torch.arange(9), torch.arange(9) % 3), batch_size=3, progress=True)
        assert capsys.readouterr().err.count("all rows of `0`. With sparse=True") == (not sparse)


def test_bags_whose_ids_never_have_the_same_length_are_replayed_by_default(ran):
    batches = [(torch.randint(50, (20 + step,)), torch.tensor([0, 3, 3, 9])) for step in range(60)]

    def loss(bag, batch):
        return bag(*batch).sin().sum()

    def optimizer(params):
        return torch.optim.SGD(params, 0.1)

    bag = nn.EmbeddingBag(50, 20, sparse=True)
    expected = serial(bag, batches, optimizer, loss)
    train(bag, lambda worker: batches, loss, optimizer=optimizer, workers=0)
    assert_same(bag, expected, 1e-4)
    assert ran["replayed step"] > 20


@pytest.mark.parametrize("with_bags", [False, True])
def test_a_resumed_run_replays_at_once_though_some_length_does_not_matter(with_bags, ran, tmp_path):
    batches = [(torch.randn(4, 5), torch.randint(50, (9 + with_bags * step,))) for step in range(50)]

    def model():
        return nn.ModuleList([nn.Linear(5, 20), *[nn.EmbeddingBag(50, 20, sparse=True)] * with_bags])

    def loss(model, batch):
        added = model[1](batch[1], torch.tensor([0, 2, 4, 6])) if with_bags else 0
        return (model[0](batch[0]) + added).tanh().mean()

    options = {"data": lambda worker: batches, "loss": loss, "workers": 0}
    whole = train(model, **options).model
    replays = ran.pop("replayed step")
    for steps in (40, 50):
        resumed = train(model, steps=steps, run_dir=tmp_path, resume=True, **options).model
    assert ran["replayed step"] == replays > 10
    assert_same(resumed, whole, 0)
