"""A glance that reads dicts and lists in machine code, for the guards that run before each replay."""

import ctypes
import sysconfig
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hogwild.jit.check.glance import Glance
from hogwild.jit.check.slots import ABSENT, Slot
from hogwild.jit.codegen.llvm.arrays import Array, Variable
from hogwild.jit.codegen.llvm.code import Code
from hogwild.jit.codegen.llvm.engine import can_run_code, kernel
from hogwild.jit.codegen.llvm.values import LONG

_CONTAINER, _LENGTH, _IS_DICT, _ENTRIES, _HEAD = range(5)
"""The words of a record. A key and a value follow for each entry that is compared, where 0 stands for any."""
_LENGTH_FIELD, _ITEMS_FIELD = range(2)
"""After an object's head, as CPython's macros PyDict_GET_SIZE, PyList_GET_SIZE and PyList_GET_ITEM have them."""
_ENTRIES_FOR_A_LOOKUP = 8
"""The kernel reads this many in the time in which Python looks one up."""
_HOLDING_THE_GIL = ctypes.PYFUNCTYPE(ctypes.c_double, ctypes.c_char_p)
_NEXT_ENTRY = ctypes.cast(ctypes.pythonapi.PyDict_Next, ctypes.c_void_p).value or 0
_HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")


class CompiledGlance(Glance):
    def __init__(
        self, sized: Sequence[Any], keyed: Sequence[dict], whole: Sequence[Any], slots: Iterable[Slot]
    ) -> None:
        compiled = list(filter(_is_readable, sized)) if _HAS_GIL and can_run_code() else []
        slots_in: dict[int, list[Slot]] = defaultdict(list)
        for slot in slots:
            slots_in[id(slot.holder)].append(slot)
        keyed_ids = set(map(id, keyed))
        whole_ids = set(map(id, whole))
        self._held: list[object] = [compiled]  # so that no other object takes one of their addresses
        words = []
        for container in compiled:
            key = id(container)
            watched = slots_in[key]
            is_read = key in keyed_ids or key in whole_ids or len(container) <= _ENTRIES_FOR_A_LOOKUP * len(watched)
            if is_read:
                slots_in[key] = [slot for slot in watched if slot.get() is ABSENT]
                words += self._record_of(container, None if key in whole_ids else {slot.key for slot in watched})
            else:
                words += [key, len(container), False, 0]
        taken = set(map(id, compiled))

        def rest_of(containers: Sequence[Any]) -> list[Any]:
            return [container for container in containers if id(container) not in taken]

        super().__init__(
            rest_of(sized), rest_of(keyed), rest_of(whole), [slot for group in slots_in.values() for slot in group]
        )
        self._records = np.array(words, LONG)
        self._differs = None
        if words:
            compare = _find_difference()
            self._differs = partial(_HOLDING_THE_GIL(compare.address), compare.words((self._records, _NEXT_ENTRY)))

    def sees_same_objects(self) -> bool:
        return not (self._differs and self._differs()) and Glance.sees_same_objects(self)

    def _record_of(self, container: dict | list, watched: set | None) -> list[int]:
        """`watched` are the keys whose values count, or None for all."""
        is_dict = isinstance(container, dict)
        entries = list(dict.items(container) if isinstance(container, dict) else enumerate(list.copy(container)))
        words = [id(container), len(entries), is_dict, len(entries)]
        for key, value in entries:
            is_watched = watched is None or key in watched
            self._held += [key, value] if is_watched else [key]
            words += [id(key), id(value) if is_watched else 0]
        return words


def _is_readable(container: object) -> bool:
    """An OrderedDict keeps its order elsewhere, and a subclass may have a length of its own."""
    return type(container) in (dict, defaultdict, list) or (type(container) is OrderedDict and len(container) < 2)


@kernel
def _find_difference(code: Code) -> None:
    words, length = code.array(LONG)
    next_entry = code.integer()
    cursor, key, value = (code.local_array(LONG, 1) for _ in range(3))
    position = Variable(code.constant(0))
    with code.repeat(lambda: position.value < length):
        record = words.offset(position.value)
        fields = Array.at(record[_CONTAINER] + object.__basicsize__, LONG)
        with code.when(fields[_LENGTH_FIELD].differs(record[_LENGTH])):
            code.finish(1)
        cursor[0] = 0
        for index in code.range(record[_ENTRIES]):
            expected = record.offset(_HEAD + 2 * index)
            with code.when(record[_IS_DICT].equals(0)):
                value[0] = Array.at(fields[_ITEMS_FIELD], LONG)[index]
            with code.when(record[_IS_DICT].differs(0)):
                code.call_function(next_entry, Array.at(record[_CONTAINER], LONG), cursor, key, value)
                with code.when(key[0].differs(expected[0])):
                    code.finish(1)
            with code.when(expected[1].differs(0) & value[0].differs(expected[1])):
                code.finish(1)
        position.value += _HEAD + 2 * record[_ENTRIES]
