"""A hash table for the distinct numbers of one batch."""

from hogwild.jit.codegen.llvm.arrays import Array, Variable
from hogwild.jit.codegen.llvm.code import Code
from hogwild.jit.codegen.llvm.values import INT, LONG, Value, at_least

EMPTY = -1


def table_size(entries: int) -> int:
    return 2 << entries.bit_length()


class HashTable:
    """Each bucket is EMPTY, or holds an index into `keys`. `size` is a power of two, above the number of keys."""

    def __init__(self, code: Code, buckets: Array, size: Value, keys: Array) -> None:
        self._code = code
        self.buckets = buckets
        self._last = size - 1
        self._keys = keys
        for span in code.spans(size, INT):
            buckets[span] = EMPTY

    def bucket_of(self, key: Value) -> Value:
        """The one that has this key, or else the one where it belongs."""
        bucket = Variable(self._first_bucket(key))

        def holds_another_key() -> Value:
            index = self.buckets[bucket.value].to(LONG)
            return (index >= 0) & self._keys[at_least(index, 0)].differs(key)

        with self._code.repeat(holds_another_key):
            bucket.value = (bucket.value + 1) & self._last
        return bucket.value

    def prefetch(self, key: Value) -> None:
        """For a key that will soon be asked for. The table of a large batch does not fit into the nearest cache."""
        self.buckets.prefetch(self._first_bucket(key), for_writing=True)

    def _first_bucket(self, key: Value) -> Value:
        return (key * 2654435761 >> 12) & self._last
