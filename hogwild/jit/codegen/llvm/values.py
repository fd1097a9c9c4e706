"""A number or a vector of numbers in a kernel, and the arithmetic on it."""

import struct
from collections.abc import Callable, Sequence

import numpy as np

FLOAT = np.dtype(np.float32)
DOUBLE = np.dtype(np.float64)
LONG = np.dtype(np.int64)
INT = np.dtype(np.int32)
BYTE = np.dtype(np.uint8)
BOOL = np.dtype(np.bool_)
_TYPES = {FLOAT: "float", DOUBLE: "double", LONG: "i64", INT: "i32", BYTE: "i8", BOOL: "i1"}


class Text:
    """A function in LLVM's language, as far as it is written."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._names = 0

    def new_name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def assign(self, instruction: str) -> str:
        name = f"%{self.new_name()}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def call(self, result: str, intrinsic: str, arguments: Sequence[tuple[str, str]], flags: str = "") -> str:
        """Each argument is a type and a name. Returns the instruction."""
        self.declarations.add(f"declare {result} @llvm.{intrinsic}({', '.join(kind for kind, _ in arguments)})")
        return f"call {flags} {result} @llvm.{intrinsic}({', '.join(map(' '.join, arguments))})"


def type_name(dtype: np.dtype, lanes: int) -> str:
    return _TYPES[dtype] if lanes == 1 else f"<{lanes} x {_TYPES[dtype]}>"


def suffix(dtype: np.dtype, lanes: int) -> str:
    """How the name of an intrinsic spells this type."""
    element = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else _TYPES[dtype]
    return element if lanes == 1 else f"v{lanes}{element}"


def _arithmetic(on_floats: str, on_integers: str, reflected: bool = False) -> Callable[["Value", "Operand"], "Value"]:
    def operator(self: "Value", other: "Operand") -> "Value":
        left, right = alike(other, self) if reflected else alike(self, other)
        instruction = on_floats if left.is_float else on_integers
        return left.derive(f"{instruction} {left.type} {left.name}, {right.name}")

    return operator


def _comparison(on_floats: str, on_integers: str) -> Callable[["Value", "Operand"], "Value"]:
    def operator(self: "Value", other: "Operand") -> "Value":
        left, right = alike(self, other)
        instruction = f"fcmp {on_floats}" if left.is_float else f"icmp {on_integers}"
        return left.derive(f"{instruction} {left.type} {left.name}, {right.name}", BOOL)

    return operator


class Value:
    """Operations follow IEEE 754, so NaN and infinity keep their meaning. `>>`, `//` and `%` know no sign."""

    def __init__(self, text: Text, name: str, dtype: np.dtype, lanes: int = 1) -> None:
        self.text = text
        self.name = name
        self.dtype = dtype
        self.lanes = lanes
        self.type = type_name(dtype, lanes)
        self.is_float = dtype.kind == "f"

    __add__ = _arithmetic("fadd", "add")
    __radd__ = _arithmetic("fadd", "add", reflected=True)
    __sub__ = _arithmetic("fsub", "sub")
    __rsub__ = _arithmetic("fsub", "sub", reflected=True)
    __mul__ = _arithmetic("fmul", "mul")
    __rmul__ = _arithmetic("fmul", "mul", reflected=True)
    __truediv__ = _arithmetic("fdiv", "")
    __rtruediv__ = _arithmetic("fdiv", "", reflected=True)
    __floordiv__ = _arithmetic("", "udiv")
    __mod__ = _arithmetic("", "urem")
    __and__ = _arithmetic("", "and")
    __or__ = _arithmetic("", "or")
    __xor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl")
    __rshift__ = _arithmetic("", "lshr")
    __lt__ = _comparison("olt", "slt")
    __le__ = _comparison("ole", "sle")
    __gt__ = _comparison("ogt", "sgt")
    __ge__ = _comparison("oge", "sge")
    equals = _comparison("oeq", "eq")
    differs = _comparison("une", "ne")
    is_index_in = _comparison("", "ult")

    def __neg__(self) -> "Value":
        return self.derive(f"fneg {self.type} {self.name}") if self.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ (True if self.dtype == BOOL else -1)

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self) if self.is_float else where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only when the kernel runs. Use where() or Code.when().")

    @property
    def typed(self) -> tuple[str, str]:
        return self.type, self.name

    def derive(self, instruction: str, dtype: np.dtype | None = None, lanes: int | None = None) -> "Value":
        """The result of an instruction, by default of this value's type."""
        return Value(
            self.text, self.text.assign(instruction), self.dtype if dtype is None else dtype, lanes or self.lanes
        )

    def to(self, dtype: np.dtype) -> "Value":
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.differs(0)
        is_signed = self.dtype.kind == "i"
        is_wider = self.dtype == BOOL or dtype.itemsize > self.dtype.itemsize
        if self.is_float and dtype.kind == "f":
            cast = "fpext" if is_wider else "fptrunc"
        elif self.is_float:
            whole = self._cast("fptosi", dtype)
            return whole.derive(f"freeze {whole.type} {whole.name}")  # LLVM would assume that it is in range
        elif dtype.kind == "f":
            cast = "sitofp" if is_signed else "uitofp"
        elif is_wider:
            cast = "sext" if is_signed else "zext"
        else:
            cast = "trunc"
        return self._cast(cast, dtype)

    def view(self, dtype: np.dtype) -> "Value":
        """The same bits."""
        return self._cast("bitcast", dtype)

    def expand(self, lanes: int) -> "Value":
        if lanes == self.lanes:
            return self
        vector = type_name(self.dtype, lanes)
        first = self.text.assign(f"insertelement {vector} poison, {self.type} {self.name}, i32 0")
        return self.derive(
            f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer", lanes=lanes
        )

    def shuffle(self, other: "Value", lanes: Sequence[int]) -> "Value":
        """Some of the lanes of both, where those of `other` are numbered after these."""
        chosen = ", ".join(f"i32 {lane}" for lane in lanes)
        return self.derive(
            f"shufflevector {self.type} {self.name}, {self.type} {other.name}, <{len(lanes)} x i32> <{chosen}>"
        )

    def sum(self) -> "Value":
        if self.lanes == 1:
            return self
        if not self.is_float:
            return self._reduce("add", "", [])
        return self._reduce("fadd", "reassoc", [constant(self.text, -0.0, self.dtype)])

    def max(self) -> "Value":
        """Of lanes that hold no NaN."""
        return self._reduce("fmax", "nnan", []) if self.lanes > 1 else self

    def any(self) -> "Value":
        return self._reduce("or", "", []) if self.lanes > 1 else self

    def _reduce(self, kind: str, flags: str, start: list["Value"]) -> "Value":
        name = f"vector.reduce.{kind}.{suffix(self.dtype, self.lanes)}"
        arguments = [value.typed for value in [*start, self]]
        return self.derive(self.text.call(type_name(self.dtype, 1), name, arguments, flags), lanes=1)

    def _cast(self, cast: str, dtype: np.dtype) -> "Value":
        return self.derive(f"{cast} {self.type} {self.name} to {type_name(dtype, self.lanes)}", dtype)


Operand = Value | float


def constant(text: Text, number: float, dtype: np.dtype, lanes: int = 1) -> Value:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            literal = "0x" + struct.pack(">d", dtype.type(number)).hex()
    else:
        literal = str(int(number))
    return Value(text, literal if lanes == 1 else f"splat ({_TYPES[dtype]} {literal})", dtype, lanes)


def alike(*operands: Operand) -> list[Value]:
    """With plain numbers in the type of the values, and all with as many lanes."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    lanes = max(value.lanes for value in values)
    first = values[0]
    return [
        operand.expand(lanes) if isinstance(operand, Value) else constant(first.text, operand, first.dtype, lanes)
        for operand in operands
    ]


def intrinsic(name: str, *operands: Operand) -> Value:
    values = alike(*operands)
    first = values[0]
    spelled = f"{name}.{suffix(first.dtype, first.lanes)}"
    return first.derive(first.text.call(first.type, spelled, [value.typed for value in values]))


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """Two plain numbers count as float32."""
    if not isinstance(if_true, Value) and not isinstance(if_false, Value):
        if_true = constant(condition.text, if_true, FLOAT)
    first, second = alike(if_true, if_false)
    lanes = max(condition.lanes, first.lanes)
    parts = [" ".join(value.expand(lanes).typed) for value in (condition, first, second)]
    return first.derive(f"select {', '.join(parts)}", lanes=lanes)


def at_least(value: Value, least: Operand) -> Value:
    """NaN in `value` stays."""
    return where(value < least, least, value)


def at_most(value: Value, most: Operand) -> Value:
    return where(value > most, most, value)


def sqrt(value: Value) -> Value:
    return intrinsic("sqrt", value)


def multiply_add(first: Operand, second: Operand, added: Operand) -> Value:
    """With one rounding, where the processor can do that."""
    return intrinsic("fmuladd", first, second, added)


def rarely(condition: Value, compute: Callable[[], Value], usual: Value) -> Value:
    """As `where`, but `compute` costs nothing while no lane needs it."""
    text = condition.text
    before, inside, after = (text.new_name() for _ in range(3))
    is_needed = condition.any()
    text.lines += [f"br label %{before}", f"{before}:", f"br i1 {is_needed.name}, label %{inside}, label %{after}"]
    text.lines.append(f"{inside}:")
    mended = where(condition, compute(), usual)
    text.lines += [f"br label %{after}", f"{after}:"]
    return usual.derive(f"phi {usual.type} [{usual.name}, %{before}], [{mended.name}, %{inside}]")
