"""Sees the torch functions that the user's code calls, for what would not show among the kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hogwild.data.batches import leaves
from hogwild.speedups import checked_forms
from hogwild.speedups.graph.graph import substitute
from hogwild.speedups.graph.lookups import Lookups
from hogwild.speedups.graph.numbers import Number
from hogwild.speedups.graph.recorder import NEEDS_VALUE, Recorder

_VALUE_READS = ("tolist", "numpy", "__array__", "__repr__", "__format__", "__dlpack__", "__contains__", "data_ptr")
_CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor")
# In C++ these read a tensor of lengths directly, and only then run kernels.
_READ_LENGTHS = ("_pack_padded_sequence", "_pad_packed_sequence", "ctc_loss")
_ARITHMETIC = frozenset(
    [
        "add",
        "sub",
        "mul",
        "div",
        "add_",
        "sub_",
        "mul_",
        "div_",
        "__add__",
        "__radd__",
        "__iadd__",
        "__sub__",
        "__isub__",
        "__mul__",
        "__rmul__",
        "__imul__",
        "__truediv__",
        "__itruediv__",
    ]
)


class FunctionWatch(TorchFunctionMode):
    def __init__(self, recorder: Recorder, inputs: Sequence[Tensor], lookups: Lookups) -> None:
        super().__init__()
        self._recorder = recorder
        self._places = {id(tensor): place for place, tensor in enumerate(inputs)}
        self._lookups = lookups
        self.touched: set[int] = set()
        """The places of the batch's tensors of which the code has used anything, if only the length."""

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        given = leaves([args, kwargs])
        if any(type(part) is Number for part in given):
            args, kwargs = self._without_numbers(name, args, kwargs)
        self._refuse_hidden_reads(name, args)
        if function is functional.embedding_bag:
            vectors, untouched = self._lookups.embedding_bag(*args, **kwargs)
            self._touch([part for part in given if not any(part is own for own in untouched)])
            return vectors
        self._touch(given)
        if function is functional.embedding:
            return self._lookups.embedding(*args, **kwargs)
        if function is functional.one_hot:
            return checked_forms.one_hot(*args, **kwargs)
        return function(*args, **kwargs)

    def _touch(self, parts: Sequence[object]) -> None:
        self.touched.update(self._places[id(part)] for part in parts if id(part) in self._places)

    def _without_numbers(self, name: str, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        """In arithmetic a number becomes an input of the graph, in the type that torch would give it."""
        if name in _ARITHMETIC and len(args) == 2 and isinstance(args[0], Tensor) and type(args[1]) is Number:
            if args[0].dtype in (torch.float32, torch.float64):
                with self._recorder.paused():
                    tensor = torch.tensor(args[1].compute(), dtype=args[0].dtype, device="cpu")
                self._recorder.graph.numbers.append((self._recorder.view_of(tensor, is_new=True), args[1]))
                args = (args[0], tensor)
        return substitute((args, kwargs), Number.fixed, Number)

    def _refuse_hidden_reads(self, name: str, args: tuple) -> None:
        has_tensor_in_list = any(
            isinstance(part, Tensor)
            for argument in args
            if isinstance(argument, list | tuple)
            for part in leaves(argument)
        )
        splits_by_tensor = name == "tensor_split" and len(args) > 1 and isinstance(args[1], Tensor)
        if name in _VALUE_READS or splits_by_tensor or (name in _CONSTRUCTORS and has_tensor_in_list):
            self._recorder.refuse(NEEDS_VALUE)
        is_packed = name in ("lstm", "gru", "rnn_tanh", "rnn_relu") and type(args[1]) is Tensor and args[1].dim() == 1
        if name in _READ_LENGTHS or is_packed:
            self._recorder.refuse(f"the shapes in {name.strip('_')} depend on the lengths of the sequences")
