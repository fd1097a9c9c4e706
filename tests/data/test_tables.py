"""pandas, dicts of columns, sparse matrices, and iterable datasets that split themselves."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, get_worker_info
from toys import Notes, assert_same, blobs, classify, in_order, mlp, serial, sgd, train

import hogwild
from hogwild.data.batches import count_samples
from hogwild.data.columns import Columns
from hogwild.data.sources import source_of

IN_ORDER = {"batch_size": 8, "shuffle": False, "optimizer": sgd, "workers": 1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("as_dict", [False, True])
def test_frames_go_by_position_and_take_the_models_type(dtype, as_dict):
    (inputs, labels), model, index = blobs(dtype=dtype), mlp().to(dtype), np.random.default_rng(0).permutation(96)
    frame, series = pd.DataFrame(inputs.double().numpy(), index), pd.Series(labels.numpy(), index[::-1], "Int8")
    expected = serial(model, in_order((inputs, labels), 8))
    data = {"x": frame, "y": series} if as_dict else (frame, series)
    loss = (lambda model, batch: classify(model, (batch["x"], batch["y"]))) if as_dict else classify
    result = train(model, data, loss, evaluate=hogwild.accuracy((frame, series)), **IN_ORDER)
    assert_same(model, expected)
    assert result.samples == 96 and result.history[-1].metrics == hogwild.accuracy((inputs, labels))(expected)


@pytest.mark.parametrize(
    ("column", "cure"),
    [
        (["a", "b"], "OrdinalEncoder"),
        (pd.Categorical([1, 2]), "OrdinalEncoder"),
        (pd.to_datetime(["2020-01-01", "2020-01-02"]), "days since"),
        ([1.0, np.nan], "fillna"),
        (pd.array([1, None], "Int64"), "fillna"),
    ],
)
def test_a_column_that_holds_no_numbers_is_named(column, cure):
    frame = pd.DataFrame({"age": [1, 2], "city": column})
    for data in ((frame, frame["age"]), {"x": frame["city"]}):
        with pytest.raises((TypeError, ValueError), match=f"column 'city'.*{cure}"):
            train(mlp(), data)


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(5000, 3, mode="sum", sparse=True, include_last_offset=True)

    def forward(self, rows):
        return self.bag(rows.col_indices(), rows.crow_indices(), per_sample_weights=rows.values())


FORMS = [sparse.csr_array, sparse.coo_matrix, lambda each: torch.tensor(each.toarray()).to_sparse()]


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("options", [{}, {"mode": "sync", "workers": 2}, {"workers": 0, "compile": True}])
@pytest.mark.parametrize("form", FORMS)
def test_a_sparse_matrix_feeds_an_embedding_bag(form, options, ran):
    matrix, labels, model = sparse.random_array((96, 5000), density=0.0006, rng=0), blobs()[1], Bags()
    dense = torch.tensor(matrix.toarray(), dtype=torch.float32)
    options = {**IN_ORDER, "optimizer": lambda params: torch.optim.SGD(params, 0.5), **options}
    batches = [(rows.to_sparse_csr(), own) for rows, own in in_order((dense, labels), 8)]
    expected = serial(model, batches, options["optimizer"])
    assert train(model, (form(matrix), labels), **options).samples == 96
    assert_same(model, expected)
    assert ran["replayed step"] == (11 if "compile" in options else 0)


def test_a_huge_sparse_matrix_is_never_made_dense():
    matrix = sparse.csr_array((np.ones(3), ([0, 5, 999_999], [1, 2, 10**9])), (10**6, 10**9 + 1))
    [batch] = source_of((matrix,), 2, False, None).load(np.array([999_999, 1, 5]))
    assert (batch.col_indices().tolist(), batch.crow_indices().tolist()) == ([10**9, 2], [0, 1, 1, 2])


def test_a_batch_of_ids_and_offsets_counts_its_bags():
    ids, offsets, labels = torch.arange(9), torch.tensor([0, 2, 7]), torch.tensor([0, 1, 1])
    closed = torch.tensor([0, 2, 7, 9])
    batches = [(ids, offsets), (ids, closed), (ids, offsets, labels), (ids, closed, torch.ones(9), labels)]
    assert [count_samples(each) for each in [*batches, {"ids": ids, "offsets": offsets}, (labels, ids, offsets)]] == [
        3
    ] * 6


def test_a_loader_over_nested_subsets_is_cut_as_columns():
    inner, outer, model = list(range(-1, -90, -1)), torch.arange(0, 80, 2), mlp()
    loader = DataLoader(Subset(Subset(TensorDataset(*blobs()), inner), outer), 8)
    expected = serial(model, list(loader))
    assert isinstance(source_of(loader, 64, True, None).load, Columns)
    train(model, loader, optimizer=sgd, workers=1)
    assert_same(model, expected)


class Shards(IterableDataset):
    def __init__(self, reads, honest=True):
        self.reads, self.honest = reads, honest

    def __iter__(self):
        info = get_worker_info()
        own = range(info.id, 5, info.num_workers) if info else range(5)
        for shard in own if self.honest else range(5):
            self.reads.add(shard)
            yield from range(20 * shard, 20 * shard + 20)


@pytest.mark.parametrize("workers", [1, 3, 6])
@pytest.mark.parametrize("loader_workers", [None, 0, 2])
def test_a_dataset_that_splits_itself_is_read_once(workers, loader_workers, tmp_path):
    reads, notes = Notes(tmp_path), Notes(tmp_path)
    data = Shards(reads) if loader_workers is None else DataLoader(Shards(reads), 64, num_workers=loader_workers)
    assert train(mlp(), data, notes.loss, workers=workers, epochs=2).samples == 200
    assert sorted(reads.read()) == sorted([*range(5)] * 2) and sorted(notes.flat()) == sorted([*range(100)] * 2)


def test_one_that_only_seems_to_is_refused(tmp_path):
    with pytest.raises(ValueError, match="gave all workers the same"):
        train(mlp(), Shards(Notes(tmp_path), honest=False), Notes(tmp_path).loss)
