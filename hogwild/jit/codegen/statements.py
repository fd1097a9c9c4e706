"""What a generated kernel computes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hogwild.jit.codegen.expressions import Load, Node, Reduce, Strided, nodes_in, require, rewrite


@dataclass
class Assign:
    """One expression for each entry of a target. All its parts have one shape.

    The value must reduce the dimensions along which the target stays put. Without a target, it is a check: the
    step stops if the value is true.
    """

    target: Load | None
    value: Node

    def __post_init__(self) -> None:
        self.nodes = nodes_in(self.value, *(self.target.children if self.target else ()))
        """Those that are computed: the value, and the target's lookups."""
        self.strided: list[Strided] = [self.target] if self.target else []
        self.strided += [node for node in self.nodes if isinstance(node, Strided)]
        self.loads = [node for node in self.nodes if type(node) is Load]
        self.reads = {load.buffer for load in self.loads}

    @property
    def writes(self) -> set[int]:
        return {self.target.buffer} if self.target else set()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.strided[0].shape

    @property
    def reductions(self) -> list[Reduce]:
        return [node for node in self.nodes if type(node) is Reduce]

    def map(self, change: Callable[[Strided], Node]) -> "Assign":
        done: dict[int, Node] = {}
        target = rewrite(self.target, change, done) if self.target else None
        assert target is None or isinstance(target, Load)
        return Assign(target, rewrite(self.value, change, done))


@dataclass
class Product:
    """`target = start + sum(left * right)`. The dimensions are any outer ones, rows, columns and the summed ones.

    `left` is the same in all columns, and `right` in all rows. Along the columns, the others have stride 1.
    """

    target: Load
    left: Load
    right: Load
    start: Load | None
    summed: int
    is_rectified: bool = False
    """Whether negative results become 0."""

    @property
    def loads(self) -> list[Load]:
        return [load for load in (self.left, self.right, self.start) if load]

    @property
    def reads(self) -> set[int]:
        return {load.buffer for load in self.loads}

    @property
    def writes(self) -> set[int]:
        return {self.target.buffer}


@dataclass
class Draw:
    """Fills a contiguous target with the next 32-bit words of torch's global generator."""

    target: Load

    @property
    def reads(self) -> set[int]:
        return set()

    @property
    def writes(self) -> set[int]:
        return {self.target.buffer}


Matrix = tuple[tuple[float, ...], ...]


@dataclass
class Transform:
    """`target = start + matrix @ source @ matrix.T`, for each of many small squares and each channel.

    The dimensions are three outer ones, a square's rows and columns, and whole vectors of channels with stride 1.
    """

    target: Load
    source: Load
    start: Load | None
    matrix: Matrix

    @property
    def reads(self) -> set[int]:
        return {load.buffer for load in (self.source, self.start) if load}

    @property
    def writes(self) -> set[int]:
        return {self.target.buffer}


@dataclass
class Loop:
    """Each task runs the body for each step. Tasks write different entries, so threads need not wait for each other."""

    tasks: int
    steps: int
    body: list[Assign | Product | Transform]
    """For the first step of the first task."""
    strides: dict[int, tuple[int, int]]
    """By buffer: how many bytes its addresses move on with each task, and with each step."""

    def part(self, whole: Load) -> Load:
        """What the body sees of a view whose first dimensions are the tasks and the steps."""
        strides = whole.strides[0] * whole.dtype.itemsize, whole.strides[1] * whole.dtype.itemsize
        require(self.strides.setdefault(whole.buffer, strides) == strides)
        return whole.permute(*range(2, len(whole.shape)))

    @property
    def reads(self) -> set[int]:
        return {buffer for statement in self.body for buffer in statement.reads}

    @property
    def writes(self) -> set[int]:
        return {buffer for statement in self.body for buffer in statement.writes}


Statement = Assign | Product | Draw | Transform | Loop


def moving_dims(node: Node) -> set[int]:
    """Those along which its value changes."""
    strided = [part for part in nodes_in(node) if isinstance(part, Strided)]
    return {dim for part in strided for dim, stride in enumerate(part.strides) if stride}


def merged_dims(parts: Sequence[Strided], dims: Sequence[int]) -> tuple[list[int], list[int]]:
    """Joins neighbours among `dims` where all parts allow it. Returns the sizes, and whose stride each has."""
    sizes: list[int] = []
    kept: list[int] = []
    for dim in dims:
        size = parts[0].shape[dim]
        if size == 1:
            continue
        if kept and all(part.strides[kept[-1]] == part.strides[dim] * size for part in parts):
            sizes[-1] *= size
            kept[-1] = dim
        else:
            sizes.append(size)
            kept.append(dim)
    return sizes, kept


def loop_dims(statement: Assign) -> tuple[list[int], list[int]]:
    """As `merged_dims`: the target's from the outermost in, and then the reduced ones."""
    parts = statement.strided
    target = statement.target
    looked_up = {dim for index in target.children for dim in moving_dims(index)} if target else set()

    def rank(dim: int) -> tuple[bool, int, int]:
        widest = max(abs(part.strides[dim]) for part in parts)
        return dim not in looked_up, -abs(target.strides[dim]) if target else 0, -widest

    return merged_dims(parts, sorted(range(len(parts[0].shape)), key=rank))


def coalesced(statement: Assign) -> Assign:
    """With as few dimensions as possible."""
    sizes, dims = loop_dims(statement)
    return statement.map(lambda part: part.as_strided(sizes, [part.strides[dim] for dim in dims]))


def has_distinct_entries(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether no two indices lead to one address."""
    reach = 1
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < reach:
            return False
        reach += stride * (size - 1)
    return True


def has_distinct_slices(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Along the first dimension."""
    reach = sum(abs(stride) * (size - 1) for size, stride in zip(shape[1:], strides[1:], strict=True))
    return abs(strides[0]) > reach


def is_dense(load: Load) -> bool:
    """Whether its entries fill one block, each once."""
    reach = sum(stride * (size - 1) for size, stride in zip(load.shape, load.strides, strict=True))
    return reach + 1 == load.numel and has_distinct_entries(load.shape, load.strides)
