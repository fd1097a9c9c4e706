"""hogwild.optim, and sparse gradients through `train`."""

import copy
import random
from functools import partial

import pytest
import torch
from torch import nn
from toys import Notes, assert_same, blobs, classify, in_order, mlp, serial, train

import hogwild
from hogwild import optim
from hogwild.jit.update import rows

LIKE_TORCH = [
    ("Adam", {"lr": 0.01}),
    ("Adam", {"betas": (0.5, 0.2), "eps": 1e-3, "weight_decay": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"lr": 1e-3, "alpha": 0.9, "momentum": 0.8, "weight_decay": 0.1, "eps": 1e-3}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 1e-2}),
]
ALL = [optim.Adam, partial(optim.RMSprop, momentum=0.5), optim.Adagrad, optim.RowAdagrad]


class Tagger(nn.Module):
    def __init__(self, sparse=True, words=50):
        super().__init__()
        self.words, self.bags = nn.Embedding(words, 4, sparse=sparse), nn.EmbeddingBag(words, 4, sparse=sparse)
        self.head = nn.Linear(4, 3)

    def forward(self, tokens):
        return self.head(self.words(tokens[:, 0]) + self.bags(tokens))


def tokens(count=96):
    sentences = torch.randint(20, (count, 3), generator=torch.Generator().manual_seed(0))
    return sentences, sentences[:, 0] % 3


@pytest.mark.parametrize(("name", "settings"), LIKE_TORCH)
def test_one_worker_and_a_plain_loop_equal_torchs_own(name, settings, tmp_path):
    ours, theirs = (partial(getattr(home, name), **settings) for home in (optim, torch.optim))
    model, batches = mlp(), in_order(blobs(), 16, 2)
    expected = serial(model, batches, theirs)
    assert_same(serial(model, batches, ours), expected, 1e-4)
    train(model, workers=1, optimizer=ours, batch_size=16, shuffle=False, epochs=2, run_dir=tmp_path)
    assert_same(model, expected, 1e-4)
    assert torch.load(tmp_path / "checkpoint.pt")["shared_state"]["0.weight"]["step"] == 12


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize(
    ("ours", "theirs"), [(optim.Adam, torch.optim.SparseAdam), (optim.Adagrad, torch.optim.Adagrad)]
)
def test_sparse_steps_equal_torchs_own(ours, theirs):
    model, batches = Tagger(), in_order(tokens(), 16, 2)
    assert_same(*(serial(model, batches, lambda params, o=each: o(params[:2], lr=0.05)) for each in (ours, theirs)))


def test_row_adagrad_by_hand():
    weights = nn.Parameter(torch.zeros(2, 2))
    weights.grad = torch.sparse_coo_tensor([[1, 1]], [[1.0, 3.0], [0.0, 4.0]], (2, 2), check_invariants=True)
    optimizer = optim.RowAdagrad([weights], lr=0.5)
    optimizer.step()
    assert optimizer.state[weights]["sum"].tolist() == [0, 25]
    torch.testing.assert_close(weights.data, torch.tensor([[0, 0], [-0.1, -0.7]]))


@pytest.mark.parametrize("build", ALL)
@pytest.mark.parametrize("seed", range(8))
def test_kernels_equal_the_torch_reference(build, seed, monkeypatch):
    draw = random.Random(seed)
    shape = (draw.randint(1, 300), *draw.choice([(), (1,), (7,), (100,), (3, 5)]))
    start, gradients = torch.randn(shape), []
    for _ in range(4):
        named = torch.randint(shape[0], (1, draw.choice([0, 5, 400])))
        sparse = torch.sparse_coo_tensor(named, torch.randn(named.shape[1], *shape[1:]), shape, check_invariants=True)
        gradients.append(draw.choice([sparse, sparse, torch.randn(shape)]))
    results = []
    for compiled in (True, False):
        monkeypatch.setattr(rows, "_compiled_can_take", lambda tensors, answer=compiled: answer)
        weights = nn.Parameter(start.clone())
        optimizer = build([weights], lr=0.1, weight_decay=0.1, eps=1e-3)
        for weights.grad in gradients:
            optimizer.step()
        results.append((weights, optimizer.state[weights]))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("build", [optim.Adam, optim.RMSprop, optim.Adagrad, optim.RowAdagrad])
def test_a_racing_write_cannot_blow_up_a_step(build, dtype):
    weights = nn.Parameter(torch.zeros(2, 2, dtype=dtype))
    optimizer = build([weights], lr=0.01)
    weights.grad = torch.full_like(weights, 100)
    optimizer.step()
    for key in optimizer.state[weights].keys() - {"step", "exp_avg"}:
        optimizer.state[weights][key].zero_()  # a slow worker writes back what it read before that step
    before, weights.grad = weights.detach().clone(), torch.full_like(weights, 1e-4)
    optimizer.step()
    assert (weights - before).abs().max() < 0.11


def test_a_state_dict_round_trip():
    model, batches = mlp(), in_order(blobs(), 32)
    expected, state = serial(model, batches, optim.Adam), None
    for batch in batches:
        optimizer = optim.Adam(model.parameters())
        if state:
            optimizer.load_state_dict(state)
        optimizer.zero_grad()
        optimizer.step(lambda batch=batch: classify(model, batch).backward())
        state = copy.deepcopy(optimizer.state_dict())
    assert_same(model, expected, 0)


def test_workers_share_one_state_and_lose_no_count(tmp_path):
    notes = Notes(tmp_path)

    def optimizer(params):
        built = optim.Adam(params)
        built.register_step_post_hook(lambda each, *_: notes.add(each.state[params[0]]["step"].sum().item()))
        return built

    for steps in (300, 600):
        train(mlp(), workers=3, optimizer=optimizer, steps=steps, run_dir=tmp_path / "run", resume=True)
    assert max(notes.read()) == 600


SPARSE_OPTIMIZERS = {
    "default": None,
    "sgd": lambda params: torch.optim.SGD(params, 0.5),
    "momentum": lambda params: torch.optim.SGD(params, 0.1, 0.5),
    "two": lambda params: [optim.RowAdagrad(params[:2], 0.1), torch.optim.Adam(params[2:])],
}


@pytest.mark.parametrize("workers", [1, 6])
@pytest.mark.parametrize("name", SPARSE_OPTIMIZERS)
def test_unseen_rows_stay_bit_identical(name, workers, tmp_path):
    model = Tagger()
    before = copy.deepcopy(model)
    options = {"optimizer": SPARSE_OPTIMIZERS[name], "clip_grad_norm": 0.5, "batch_size": 8, "workers": workers}
    for epochs in (2, 4):
        train(model, tokens(), epochs=epochs, run_dir=tmp_path, resume=True, **options)
    for table, old in ((model.words, before.words), (model.bags, before.bags)):
        assert torch.equal(table.weight[20:], old.weight[20:]) and (table.weight[:20] != old.weight[:20]).all()


@pytest.mark.parametrize("clip", [None, 0.1])
def test_sparse_sgd_with_repeated_rows_equals_a_dense_loop(clip):
    model, dense, descent = Tagger(), Tagger(sparse=False), SPARSE_OPTIMIZERS["sgd"]
    dense.load_state_dict(model.state_dict())
    train(model, tokens(), workers=1, optimizer=descent, clip_grad_norm=clip, batch_size=32, shuffle=False)
    assert_same(model, serial(dense, in_order(tokens(), 32), descent, clip=clip))


def test_the_guard_sees_sparse_gradients():
    def loss(model, batch):
        return (model.words(batch[0]) * 0).sqrt().sum()

    with pytest.raises(hogwild.WorkerError, match="`words.weight` holds NaN"):
        train(Tagger(), tokens(), loss)


def test_a_step_allocates_nothing_of_a_tables_size():
    model = Tagger(words=500_000)
    with torch.profiler.profile(profile_memory=True) as profile:
        train(model, tokens(), workers=0, optimizer=optim.RowAdagrad, clip_grad_norm=1, steps=3)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 100_000


def test_bad_settings():
    with pytest.raises(ValueError, match="`lr` must be at least 0"):
        optim.RowAdagrad(mlp().parameters(), lr=-1)
    with pytest.raises(ValueError, match="`betas`"):
        optim.Adam(mlp().parameters(), betas=(0.9, 1))
