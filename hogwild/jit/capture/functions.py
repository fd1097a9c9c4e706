"""Sees the torch functions that the user's code calls, for what would not show among the kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hogwild.jit.capture import checked_forms, gru
from hogwild.jit.capture.graph import Call
from hogwild.jit.capture.lookups import Lookups
from hogwild.jit.capture.numbers import Number, fixed
from hogwild.jit.capture.recorder import Recorder, Unwatched
from hogwild.runtime import dispatch, internals, nested

# They give Python a tensor's memory, or its values as text.
_ESCAPES = frozenset({"numpy", "__array__", "__dlpack__", "apply_", "map_", "untyped_storage", "storage"})
_READS_ALL = frozenset({"tolist", "__repr__", "__format__", "__contains__"})
# Besides passing them to kernels, these read tensors of lengths directly.
_READS_LENGTHS = frozenset({"ctc_loss", "_pack_padded_sequence", "_pad_packed_sequence"})
# They are known to use no more of a tensor than its shape, type and flags.
_READS_NO_VALUES = frozenset(
    [
        "__get__",
        "__set__",
        "__delete__",
        "__len__",
        "__hash__",
        "__iter__",
        "size",
        "dim",
        "ndimension",
        "numel",
        "nelement",
        "stride",
        "storage_offset",
        "element_size",
        "is_contiguous",
        "is_floating_point",
        "is_complex",
        "is_signed",
        "is_inference",
        "is_conj",
        "is_neg",
        "is_shared",
        "is_pinned",
        "type",
        "get_device",
        "data_ptr",
        "requires_grad_",
        "retain_grad",
        "register_hook",
        "backward",
        "grad",
        "to",
        "type_as",
        "view_as",
        "expand_as",
        "reshape_as",
        "new",
        "new_tensor",
        "result_type",
        "is_same_size",
        "is_set_to",
        "broadcast_tensors",
        "detach_",
        "_is_view",
        "_is_zerotensor",
    ]
)
# Each takes a tensor without dimensions in the place of a number, and means the same.
_TAKES_TENSORS = frozenset(
    [
        "add",
        "sub",
        "mul",
        "div",
        "true_divide",
        "pow",
        "rsub",
        "lt",
        "le",
        "gt",
        "ge",
        "eq",
        "ne",
        "lerp",
        "where",
        "masked_fill",
        "fill",
        "copy",
        "setitem",
        "clamp",
        "clip",
        "clamp_min",
        "clamp_max",
        "radd",
        "rmul",
        "rdiv",
        "rtruediv",
        "rpow",
        "truediv",
        "iadd",
        "isub",
        "imul",
        "idiv",
        "itruediv",
        "ipow",
    ]
)


class FunctionWatch(TorchFunctionMode):
    def __init__(self, recorder: Recorder, inputs: Sequence[Tensor], lookups: Lookups, uses_numbers: bool) -> None:
        super().__init__()
        self._recorder = recorder
        self._inputs = {id(tensor): index for index, tensor in enumerate(inputs)}
        self._lookups = lookups
        self._uses_numbers = uses_numbers
        self.touched: set[int] = set()
        """The inputs of which the code has used anything, if only the length."""

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        if name in _READS_NO_VALUES and not kwargs and len(args) == 1:
            self._touch(args)
            return function(*args)
        given = _given(args, kwargs)
        if any(type(part) is Number for part in given):
            return self._with_numbers(function, name, args, kwargs)
        tensors = [part for part in given if isinstance(part, Tensor)]
        if function is functional.embedding_bag:
            vectors, untouched = self._lookups.embedding_bag(*args, **kwargs)
            self._touch([tensor for tensor in tensors if not any(tensor is ragged for ragged in untouched)])
            return vectors
        self._touch(tensors)
        if function is Tensor.item and self._uses_numbers and args[0].dtype != torch.bool and not args[0].is_complex():
            return self._recorder.item(args[0])
        if function is functional.embedding:
            return self._lookups.embedding(*args, **kwargs)
        if function is functional.one_hot:
            return checked_forms.one_hot(*args, **kwargs)
        if function is torch.gru and gru.suits(args, kwargs):
            return gru.gru(*args)
        self._note_what_escapes(function, name, args)
        outer = self._recorder.given_to_kernels
        seen = self._recorder.given_to_kernels = set()
        try:
            returned = function(*args, **kwargs)
        finally:
            self._recorder.given_to_kernels = outer | seen if len(outer) < 64 else seen
        if name not in _READS_NO_VALUES and name not in _ESCAPES:
            self._guard_hidden_reads(name, args, tensors, returned, seen)
        return returned

    def _touch(self, parts: Sequence[object]) -> None:
        self.touched.update(self._inputs[id(part)] for part in parts if id(part) in self._inputs)

    def _note_what_escapes(self, function: Callable, name: str, args: tuple) -> None:
        causes = self._recorder.causes
        if name in _ESCAPES:
            is_temporary = self._recorder.sandbox.is_own(args[0])
            (causes.note if is_temporary else causes.abort)(
                f"the step calls {name}() on a tensor", "do that outside the step"
            )
        elif function == Tensor.data.__set__ and not self._recorder.sandbox.is_own(args[0]):  # type: ignore[attr-defined]
            causes.note("the step assigns to a tensor's .data", "write tensor.data.copy_(...)")

    def _guard_hidden_reads(self, name: str, args: tuple, tensors: list[Tensor], returned: Any, seen: set[int]) -> None:
        """Torch can take lengths, indices and single numbers out of a tensor without any kernel.

        So a tensor of that kind which no kernel got counts as read by Python.
        """
        results = nested.instances(returned, Tensor)
        for tensor in tensors:
            if not internals.has_values(tensor):
                continue
            is_whole = not (tensor.is_floating_point() or tensor.is_complex())
            is_unused = dispatch.storage_id(tensor) not in seen and not any(tensor is result for result in results)
            is_in_list = name in ("tensor", "as_tensor", "asarray") and tensor is not args[0]
            is_lengths = (
                name in _READS_LENGTHS
                and is_whole
                and tensor.dim() == 1
                and not (name == "ctc_loss" and tensor is args[1])
            )
            if name in _READS_ALL or is_lengths or is_in_list or (is_unused and (is_whole or tensor.numel() == 1)):
                self._recorder.expect_values(tensor)

    def _with_numbers(self, function: Callable, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        """In arithmetic a number becomes a tensor that each replay fills. Anywhere else its value is fixed."""
        operation = name.strip("_")
        kwargs = dict(kwargs)
        with self:
            if operation in ("add", "sub") and len(args) == 2 and type(kwargs.get("alpha")) is Number:
                return function(args[0], args[1] * kwargs.pop("alpha"), **kwargs)
            if operation in ("addcmul", "addcdiv") and len(args) == 3 and type(kwargs.get("value")) is Number:
                return function(args[0], args[1] * kwargs.pop("value"), args[2], **kwargs)
            filler = _filler_of(operation, args, kwargs)
            if filler:
                return function(*filler[0], **kwargs).fill_(filler[1])
            dtype = _type_for_numbers(operation, args, kwargs)
            if dtype is not None:
                first = 2 if operation == "setitem" else 0
                is_bounds = operation in ("clamp", "clip")

                def converted(value: Any) -> Any:
                    if type(value) is Number:
                        return self._as_tensor(value, dtype)
                    return torch.tensor(value, dtype=dtype) if is_bounds and type(value) in (int, float) else value

                args = (*args[:first], *map(converted, args[first:]))
                kwargs = {key: value if key == "alpha" else converted(value) for key, value in kwargs.items()}
            return function(*fixed(args), **fixed(kwargs))

    def _as_tensor(self, number: Number, dtype: torch.dtype) -> Tensor:
        with Unwatched():
            tensor = torch.tensor(number.value, dtype=dtype, device="cpu")
            self._recorder.sandbox.adopt(tensor)
            view = self._recorder.view_of(tensor)
        self._recorder.graph.steps.append(Call(Tensor.fill_, (view, number.variable), writes={view.buffer}))
        return tensor


def _given(args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    found = nested.leaves((args, kwargs))
    return found + [end for part in found if type(part) is slice for end in (part.start, part.stop, part.step)]


def _filler_of(operation: str, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, Number] | None:
    """For a function that makes a tensor of one number: its arguments with a plain number, and that number."""
    index = {"tensor": 0, "as_tensor": 0, "scalar_tensor": 0, "full": 1, "full_like": 1, "new_full": 2}.get(operation)
    if index is None or len(args) != index + 1 or kwargs.get("requires_grad"):
        return None
    value = args[index]
    is_listed = index == 0 and type(value) is list and len(value) == 1
    number = value[0] if is_listed else value
    if type(number) is not Number:
        return None
    return (*args[:index], [number.value] if is_listed else number.value), number


def _type_for_numbers(operation: str, args: tuple, kwargs: dict[str, Any]) -> torch.dtype | None:
    """The one in which torch would compute. None if a tensor cannot stand in for a number here."""
    operands = [*args, *kwargs.values()][operation == "where" :]
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    numbers = [operand.value for operand in operands if type(operand) is Number]
    if operation not in _TAKES_TENSORS or not tensors or not numbers:
        return None
    dtype = tensors[0].dtype
    if dtype in (torch.float32, torch.float64):
        return dtype
    if all(type(number) is int for number in numbers):
        return torch.int64 if dtype == torch.int64 else None
    is_product = operation in ("mul", "rmul", "add", "radd", "sub", "rsub", "div", "truediv")
    return torch.get_default_dtype() if is_product and dtype in (torch.int64, torch.bool) else None
