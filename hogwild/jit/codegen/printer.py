"""Writes the steps of a program as text, for people."""

from collections.abc import Iterable, Mapping

from hogwild.jit.capture.graph import Call, Operation
from hogwild.jit.codegen.expressions import Apply, Constant, Load, Node, Reduce, Strided
from hogwild.jit.codegen.primitives import OPERATORS
from hogwild.jit.codegen.statements import Assign, Draw, Loop, Product, Statement, Transform, coalesced

_INDICES = "ijklmnopqrstuvwxyz"


def show(steps: Iterable[Statement | Operation | Call], names: Mapping[int, str]) -> str:
    """A line for each. A buffer without a name is called b0, b1 and so on, in the order of first use."""
    printer = _Printer(names)
    return "\n".join(map(printer.line, steps))


class _Printer:
    def __init__(self, names: Mapping[int, str]) -> None:
        self._names = dict(names)
        self._unnamed = 0

    def line(self, step: Statement | Operation | Call) -> str:
        if isinstance(step, Assign):
            step = coalesced(step)
            head = f"{self._text(step.target)} =" if step.target else "stop if"
            return _with_ranges(f"{head} {self._text(step.value)}", step.shape)
        if isinstance(step, Product):
            start = f"{self._text(step.start)} + " if step.start else ""
            product = f"sum({self._text(step.left)} * {self._text(step.right)})"
            value = f"at_least({start}{product}, 0)" if step.is_rectified else start + product
            return _with_ranges(f"{self._text(step.target)} = {value}", step.target.shape)
        if isinstance(step, Transform):
            start = f"{self._text(step.start)} + " if step.start else ""
            return _with_ranges(
                f"{self._text(step.target)} = {start}transform({self._text(step.source)})", step.target.shape
            )
        if isinstance(step, Loop):
            body = [f"    {self.line(statement)}" for statement in step.body]
            moves = ", ".join(f"{self._name(buffer)} by {strides}" for buffer, strides in step.strides.items())
            return "\n".join([f"for {step.tasks} tasks of {step.steps} steps, with bytes moving in {moves}:", *body])
        if isinstance(step, Draw):
            return _with_ranges(f"{self._text(step.target)} = draw()", step.target.shape)
        written = ", ".join(map(self._name, sorted(step.writes)))
        read = ", ".join(map(self._name, sorted(step.reads)))
        runner = "torch" if isinstance(step, Operation) else "python"
        return f"{written}{' = ' * bool(written)}{runner}: {step.name}({read})"

    def _name(self, buffer: int) -> str:
        if buffer not in self._names:
            self._names[buffer] = f"b{self._unnamed}"
            self._unnamed += 1
        return self._names[buffer]

    def _text(self, node: Node, is_operand: bool = False) -> str:
        if isinstance(node, Constant):
            return f"{node.value:g}"
        if isinstance(node, Reduce):
            return f"{node.kind}({self._text(node.operand)})"
        if isinstance(node, Apply) and node.name in OPERATORS:
            text = f" {node.name} ".join(self._text(operand, is_operand=True) for operand in node.operands)
            return f"({text})" if is_operand else text
        if isinstance(node, Apply):
            return f"{node.dtype if node.name == 'cast' else node.name}({', '.join(map(self._text, node.operands))})"
        assert isinstance(node, Strided)
        terms = [_times(stride, index) for stride, index in zip(node.strides, _INDICES, strict=False) if stride]
        if isinstance(node, Load):
            terms += [_times(lookup.stride, self._text(lookup.index, is_operand=True)) for lookup in node.lookups]
        address = " + ".join([*terms, str(node.offset)] if node.offset or not terms else terms)
        return f"{self._name(node.buffer)}[{address}]" if isinstance(node, Load) else f"({address})"


def _times(stride: int, index: str) -> str:
    return index if stride == 1 else f"{stride}*{index}"


def _with_ranges(text: str, shape: tuple[int, ...]) -> str:
    ranges = ", ".join(f"{index} < {size}" for index, size in zip(_INDICES, shape, strict=False) if size > 1)
    return f"{text}  for {ranges}" if ranges else text
