"""Data that is held as columns, from which batches are cut with no Python for each sample."""

import array
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.data.gather_kernel import row_copier
from hogwild.runtime.console import without_warnings

_NUMPY_TYPES = (torch.int64, torch.int32, torch.float32, torch.float64)


@dataclass
class SparseRows:
    """The three arrays of a CSR matrix."""

    starts: np.ndarray
    ids: np.ndarray
    values: np.ndarray
    width: int

    def __len__(self) -> int:
        return len(self.starts) - 1

    def take(self, rows: np.ndarray) -> Tensor:
        firsts = self.starts[rows]
        starts = np.zeros(len(rows) + 1, np.int64)
        lengths = self.starts[rows + 1] - firsts
        np.cumsum(lengths, out=starts[1:])
        entries = np.repeat(firsts - starts[:-1], lengths) + np.arange(starts[-1])
        ids = torch.from_numpy(self.ids[entries]).long()
        values = torch.from_numpy(self.values[entries])
        with without_warnings():  # torch calls its CSR tensors beta
            return torch.sparse_csr_tensor(
                torch.from_numpy(starts), ids, values, (len(rows), self.width), device="cpu", check_invariants=False
            )


class Columns:
    # Defaults, which pickles of release 0.1.0 lack.
    converted: Sequence[int] = ()
    """The places of the columns whose floating-point values take `float_type`."""
    float_type = torch.float32
    indices: np.ndarray | None = None
    """For a subset: which row each sample is."""
    arrays: Sequence[int] = ()
    """The places of the columns that the user gave as arrays or tables, and not as tensors."""
    extremes: Sequence[tuple[int, str, int | float]] = ()
    """For each part of a column that may be converted: the column's place, the part's name, its largest magnitude."""

    def __init__(self, columns: Sequence[Any], bundle: Callable[[list], Any]) -> None:
        self.columns = columns
        self.bundle = bundle

    def __call__(self, rows: np.ndarray) -> Any:
        rows = self._rows_of(rows)
        parts = [_take(column, rows) for column in self.columns]
        for index in self.converted:
            parts[index] = parts[index].to(self.float_type)
        return self.bundle(parts)

    def _rows_of(self, samples: Any) -> np.ndarray:
        """A sampler gives a list, whose numbers may be negative or out of range."""
        if type(samples) is not np.ndarray:
            count = len(self.columns[0] if self.indices is None else self.indices)
            try:
                samples = np.frombuffer(array.array("q", samples), np.int64)
            except TypeError:
                raise TypeError(f"a sampler must give whole numbers for tensors, not {samples!r:.80}.") from None
            if np.maximum.reduce(samples.view(np.uint64)) >= count:
                samples = np.arange(count)[samples]
        return samples if self.indices is None else self.indices[samples]

    def __getitem__(self, row: int) -> Any:
        """One sample, for a `collate` function."""
        parts = [column[row] for column in self.columns]
        for index in self.converted:
            parts[index] = torch.as_tensor(parts[index], dtype=self.float_type, device="cpu")
        return self.bundle(parts)

    def use_float_type(self, float_type: torch.dtype, inputs_are_floats: bool) -> None:
        """Raises ValueError if that type cannot hold a column. With `inputs_are_floats`, arrays take it too."""
        self.float_type = float_type
        if inputs_are_floats:
            wider = [index for index in self.arrays if index == 0 or _kind_of(self.columns[index]) == "f"]
            self.converted = sorted({*self.converted, *wider})
        limits = torch.finfo(float_type)
        for index, name, largest in self.extremes:
            limit = 2 / limits.eps if isinstance(largest, int) else limits.max
            if index in self.converted and math.inf > largest > limit:
                raise ValueError(
                    f"{name} holds {largest:,}, which would change as {float_type}, the type of the model's weights. "
                    "Scale it if it is an amount. Pass ids as a column of their own, beside the table."
                )

    def gatherer(self, buffers: Sequence[Tensor | None]) -> Callable[[np.ndarray], None]:
        """A function that writes the batch of some rows into these buffers, one for each column.

        It holds the columns' addresses, so it must be built again once a tensor has moved, as into shared memory.
        """
        direct = []
        others = []
        for column, buffer in zip(self.columns, buffers, strict=True):
            if buffer is None:
                continue
            with suppress(TypeError, RuntimeError):  # NumPy lacks some of torch's types
                values = np.asarray(column)
                if values.flags.c_contiguous and values.dtype == buffer.numpy().dtype and buffer.is_contiguous():
                    direct.append(row_copier(values, buffer.numpy()))
                    continue
            others.append((column, buffer))

        def gather(rows: np.ndarray) -> None:
            rows = self._rows_of(rows)
            for copy_rows in direct:
                copy_rows(rows)
            for column, buffer in others:
                buffer.copy_(_take(column, rows))

        return gather

    @property
    def is_dense(self) -> bool:
        return not any(isinstance(column, SparseRows) for column in self.columns)


def _take(column: Any, rows: np.ndarray) -> Tensor:
    if not isinstance(column, Tensor):
        return column.take(rows) if isinstance(column, SparseRows) else torch.from_numpy(column[rows])
    if (
        column.dim() == 1
        and column.dtype in _NUMPY_TYPES
        and column.is_cpu
        and not (column.requires_grad or column.is_sparse)
    ):
        return torch.from_numpy(column.numpy().take(rows))  # several times as fast on single numbers
    return column.index_select(0, torch.from_numpy(rows).to(column.device))


@dataclass
class _AsDict:
    keys: list

    def __call__(self, parts: list) -> dict:
        return dict(zip(self.keys, parts, strict=True))


def columns_of(data: tuple | Mapping, collates: bool) -> tuple[Columns, int]:
    """Also returns the number of samples. With `collates`, the user's function gets them one by one."""
    given = dict(data) if isinstance(data, Mapping) else dict(enumerate(data))
    plain = [_plain(column, f"`data[{key!r}]`", collates) for key, column in given.items()]
    lengths = [len(values) for values in plain]
    if len(set(lengths)) > 1:
        raise ValueError(f"the columns in `data` must have equal lengths, but they have {lengths}.")
    columns = Columns(plain, _AsDict(list(given)) if isinstance(data, Mapping) else tuple)
    columns.converted = []
    columns.arrays = []
    columns.extremes = []
    for index, (key, original) in enumerate(given.items()):
        column = plain[index]
        if isinstance(column, Tensor):
            continue
        columns.arrays.append(index)
        if column is not original:
            columns.extremes += [(index, *part) for part in _extremes(original, column, f"`data[{key!r}]`")]
            if _kind_of(column) in ("biuf" if isinstance(column, SparseRows) else "f"):
                columns.converted.append(index)
    return columns, lengths[0] if lengths else 0


def _kind_of(column: np.ndarray | SparseRows) -> str:
    return (column.values if isinstance(column, SparseRows) else column).dtype.kind


def _extremes(original: Any, column: np.ndarray | SparseRows, name: str) -> Iterator[tuple[str, int | float]]:
    parts = [(name, column.values if isinstance(column, SparseRows) else column)]
    if is_pandas(original, "DataFrame"):
        parts = [(f"column {label!r} of {name}", _numbers(series, name)) for label, series in original.items()]
    for part_name, values in parts:
        if values.size and values.dtype.kind in "iuf":
            yield part_name, max(abs(values.min().item()), abs(values.max().item()))


def is_pandas(value: object, *kinds: str) -> bool:
    """Without importing it: whoever holds such an object has done that."""
    return "pandas" in sys.modules and isinstance(value, tuple(getattr(sys.modules["pandas"], kind) for kind in kinds))


def is_sparse_matrix(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.layout != torch.strided and value.dim() == 2 and value.dense_dim() == 0
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value)


def _plain(column: Any, name: str, collates: bool) -> Tensor | np.ndarray | SparseRows:
    if is_pandas(column, "Series"):
        return _numbers(column, name if column.name is None else f"column {column.name!r} of `data`")
    if is_pandas(column, "DataFrame"):
        parts = [_numbers(series, f"column {label!r} of {name}") for label, series in column.items()]
        if not parts:
            raise ValueError(f"{name} has no columns.")
        return np.stack(parts, 1)
    if is_sparse_matrix(column) and not (collates and isinstance(column, Tensor)):
        if collates or column.ndim != 2:
            raise TypeError(f"{name} is sparse, so it needs two dimensions and is batched without `collate`.")
        return _sparse_rows(column)
    if not isinstance(column, Tensor | np.ndarray) or not column.ndim:
        raise TypeError(
            f"{name} is a {type(column).__name__} with no rows to cut. A column is a tensor, an array, a pandas "
            "object or a sparse matrix, with a row for each sample; pass other samples as a list."
        )
    if isinstance(column, np.ndarray) and not collates and not (column.dtype.kind in "biufc" and column.dtype.isnative):
        raise TypeError(f"{name} is an array of {column.dtype}. Convert it to numbers, or pass `collate`.")
    return column


def _numbers(series: Any, name: str) -> np.ndarray:
    missing = int(series.isna().sum())
    if missing:
        raise ValueError(
            f"{name} has {missing:,} missing values. Fill them with fillna(), or drop their rows with dropna()."
        )
    series = series.infer_objects()
    if series.dtype.kind in "mM":
        raise TypeError(f"{name} holds dates or durations. Turn them into numbers, such as days since the first.")
    if series.dtype.kind not in "biufc":
        raise TypeError(
            f"{name} holds text or categories. Number them with scikit-learn's OrdinalEncoder, "
            "and keep that encoder for the data that the model will be given later."
        )
    if is_pandas(series.dtype, "SparseDtype"):
        raise TypeError(f"{name} is sparse. Pass its frame as a sparse matrix: frame.sparse.to_coo().")
    values = series.to_numpy(getattr(series.dtype, "numpy_dtype", None))
    if values.dtype == np.uint64 and values.size and values.max() > np.iinfo(np.int64).max:
        raise ValueError(f"{name} holds {values.max():,}, which is too large for int64. Number its values from 0.")
    # Codes may be int8, and a loss wants int64.
    return values.astype(np.int64, copy=False) if values.dtype.kind in "iu" else values


def _sparse_rows(matrix: Any) -> SparseRows:
    if isinstance(matrix, Tensor):
        with without_warnings():
            csr = matrix.detach().cpu().to_sparse_csr()
        return SparseRows(csr.crow_indices().numpy(), csr.col_indices().numpy(), csr.values().numpy(), csr.shape[1])
    csr = matrix.tocsr()
    if not csr.has_canonical_format:  # torch needs each row's ids sorted and distinct
        csr = csr.copy()
        csr.sum_duplicates()
    return SparseRows(csr.indptr, csr.indices, csr.data, csr.shape[1])
