"""Takes an update rule over the rows that a gradient names."""

from collections.abc import Iterator

import numpy as np

from hogwild.jit.codegen.llvm.arrays import Array, Matrix, Variable
from hogwild.jit.codegen.llvm.code import Code
from hogwild.jit.codegen.llvm.engine import kernel
from hogwild.jit.codegen.llvm.hashing import HashTable, table_size
from hogwild.jit.codegen.llvm.values import DOUBLE, INT, LONG, Value, at_most, sqrt, where
from hogwild.jit.update import rule_kernels

_SHORT_ROW = 32
_LONGEST_FETCH = 1024
_CACHE_LINE = 64
_NONE = -1


class _Chain:
    """The first entry of each distinct row, and for each entry the next of the same row. All lie in one array."""

    def __init__(self, code: Code, entries: Value) -> None:
        self._code = code
        self.head, length = code.array(INT)
        self.firsts = self.head.offset(1)
        self.later = self.firsts.offset(entries)
        self.buckets = self.later.offset(entries)
        self.bucket_count = length - 2 * entries - 1

    @property
    def count(self) -> Value:
        return self.head[0].to(LONG)

    def repeats(self, first: Value) -> Iterator[Value]:
        entry = Variable(self.later[first].to(LONG))
        with self._code.repeat(lambda: entry.value >= 0):
            yield entry.value
            entry.value = self.later[entry.value].to(LONG)

    def add_up(self, gradients: Matrix, first: Value, scratch: Array) -> Array:
        """The whole gradient of the row that this entry names."""
        code = self._code
        total = Variable(gradients[first].address())
        for repeat in self.repeats(first):
            so_far = Array.at(total.value, scratch.dtype)
            added = gradients[repeat]
            for span in code.spans(gradients.width, scratch.dtype):
                scratch[span] = so_far[span] + added[span]
            total.value = scratch.address()
        return Array.at(total.value, scratch.dtype)


def chain_length(entries: int) -> int:
    return 1 + 2 * entries + table_size(entries)


@kernel
def link_repeats(code: Code) -> None:
    """Returns 1 if a row is out of range. The hash table is as large as the batch, however large the parameter is."""
    rows, entries = code.array(LONG)
    height = code.integer()
    chain = _Chain(code, entries)
    table = HashTable(code, chain.buckets, chain.bucket_count, rows)
    count = Variable(code.constant(0))
    for entry in code.range(entries):
        row = rows[entry]
        with code.when(~row.is_index_in(height)):
            code.finish(1)
        bucket = table.bucket_of(row)
        latest = chain.buckets[bucket].to(LONG)
        # Without a branch, which the processor could not predict.
        is_first = latest < 0
        chain.later[where(is_first, entry, latest)] = entry
        chain.later[entry] = _NONE
        chain.firsts[count.value] = entry
        count.value += is_first.to(LONG)
        chain.buckets[bucket] = entry
    chain.head[0] = count.value


@kernel
def over_all_rows(code: Code, rule: str, dtype: np.dtype, state_count: int) -> None:
    settings = rule_kernels.read_settings(code, rule, dtype)
    gradients = code.matrix(dtype)
    weights = code.matrix(dtype)
    states = [code.matrix(dtype) for _ in range(state_count)]
    for row in code.range(weights.height):
        run = rule_kernels.Run(code, weights.width, weights[row], gradients[row], settings)
        rule_kernels.apply(rule, run, [state[row] for state in states])


@kernel
def over_named_rows(code: Code, rule: str, dtype: np.dtype, state_count: int) -> None:
    rows, entries = code.array(LONG)
    chain = _Chain(code, entries)
    scratch, _ = code.array(dtype)
    settings = rule_kernels.read_settings(code, rule, dtype)
    gradients = code.matrix(dtype)
    weights = code.matrix(dtype)
    states = [code.matrix(dtype) for _ in range(state_count)]
    count = chain.count
    ahead = _rows_ahead(weights)
    for turn in code.range(count):
        coming = rows[chain.firsts[at_most(turn + ahead, count - 1)]]
        for table in (weights, *states):
            _fetch(code, table, coming)
        first = chain.firsts[turn].to(LONG)
        row = rows[first]
        run = rule_kernels.Run(code, weights.width, weights[row], chain.add_up(gradients, first, scratch), settings)
        rule_kernels.apply(rule, run, [state[row] for state in states])


@kernel
def sgd_over_entries(code: Code, dtype: np.dtype) -> None:
    """Without momentum or decay, so repeated rows need not be added up first. Returns 1 if a row is out of range."""
    rows, entries = code.array(LONG)
    settings = rule_kernels.read_settings(code, "sgd", dtype)
    gradients = code.matrix(dtype)
    weights = code.matrix(dtype)
    for entry in code.range(entries):
        with code.when(~rows[entry].is_index_in(weights.height)):
            code.finish(1)
    ahead = _rows_ahead(weights)
    for entry in code.range(entries):
        _fetch(code, weights, rows[at_most(entry + ahead, entries - 1)])
        run = rule_kernels.Run(code, weights.width, weights[rows[entry]], gradients[entry], settings)
        rule_kernels.apply("sgd", run, [])


def _rows_ahead(weights: Matrix) -> Value:
    """Enough to cover the time that memory takes to answer."""
    return where(weights.width < _SHORT_ROW, 32, at_most(weights.width, 10))


def _fetch(code: Code, table: Matrix, row: Value) -> None:
    """Rows lie far apart, or in another core's cache, so the processor cannot foresee them."""
    itemsize = table.entries.dtype.itemsize
    line = _CACHE_LINE // itemsize
    entries = table[row]
    length = at_most(table.width, _LONGEST_FETCH // itemsize)
    for start in code.range(length, line):
        entries.prefetch(start, for_writing=True)
    entries.prefetch(length - 1, for_writing=True)


@kernel
def project(code: Code, dtype: np.dtype) -> None:
    """Scale each of these rows down to at most a length."""
    weights = code.matrix(dtype)
    rows, entries = code.array(LONG)
    max_norm = code.number(DOUBLE)
    for entry in code.range(entries):
        row = weights[rows[entry]]
        length = sqrt(code.sum_of_squares(row, weights.width))
        with code.when(length > max_norm):
            factor = (max_norm / length).to(dtype)
            for span in code.spans(weights.width, dtype):
                row[span] *= factor


@kernel
def sum_of_squares(code: Code, dtype: np.dtype) -> None:
    code.finish(code.sum_of_squares(*code.array(dtype)))


@kernel
def sum_of_row_squares(code: Code, dtype: np.dtype) -> None:
    """The squared norm of a sparse gradient, in which a row may come more than once."""
    gradients = code.matrix(dtype)
    chain = _Chain(code, gradients.height)
    scratch, _ = code.array(dtype)
    total = Variable(code.constant(0, DOUBLE))
    for turn in code.range(chain.count):
        gradient = chain.add_up(gradients, chain.firsts[turn].to(LONG), scratch)
        total.value += code.sum_of_squares(gradient, gradients.width)
    code.finish(total.value)
