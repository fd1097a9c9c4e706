"""Generated kernels against torch's own, forward and backward, on odd shapes, layouts and values."""

import math
import random

import pytest
import torch
from llvmlite import binding
from torch.nn import functional as F

from hogwild.context import active_context
from hogwild.jit.capture.numbers import Position
from hogwild.jit.capture.recording import record
from hogwild.jit.codegen import fusion, loops, plan, tiles, transposing
from hogwild.jit.codegen.llvm import engine
from hogwild.jit.codegen.lowerings import LOWERINGS
from hogwild.jit.replay.program import replay_of

pytestmark = pytest.mark.skipif(engine.compiler().vector_bytes < 32, reason="kernels are generated for AVX2 and wider")
SPECIAL = torch.tensor([0, -0.0, 1, -1, 20, 21, 88, 89, -88, -104, 1e-30, -1e-30, 1e30, math.inf, -math.inf, math.nan])


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module", params=["this processor", "AVX2"])
def processor(request):
    def forget_kernels():
        for cache in (loops._kernel_and_sizes, loops._loops, tiles._tiles, transposing._transpose):
            cache.cache_clear()

    if request.param == "this processor":
        yield
        return
    features = {
        name: has and "512" not in name and "avx10" not in name for name, has in binding.get_host_cpu_features().items()
    }
    narrow = engine.Compiler("haswell", features)
    with pytest.MonkeyPatch.context() as patch:
        for module in (engine, plan):
            patch.setattr(module, "compiler", lambda: narrow)
        forget_kernels()
        yield
    forget_kernels()


def results(function, tensors):
    """Its values, and the gradient of each floating-point argument."""
    leaves = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
    value = function(*leaves)
    if not value.requires_grad:
        return [value]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    seed = torch.arange(value.numel()).view(value.shape).remainder(7) - 2.5
    return [
        value.detach(),
        *(own for own in torch.autograd.grad(value, wanted, seed, allow_unused=True) if own is not None),
    ]


def replayed(function, tensors):
    graph = record(lambda batch, *_: results(function, batch), tensors, Position(active_context()), [])
    left = {step.name for step in plan.generate(graph)[1] if not isinstance(step, plan.Generated)}
    program = replay_of(graph)()
    program.memory._block.fill_(255)  # NaN, wherever a kernel reads what none has written
    return program, left - {"arange", "remainder"}


def check(function, *tensors, left_to_torch=(), tolerance=2e-5):
    program, left = replayed(function, tensors)
    assert left <= set(left_to_torch)
    program.load(tensors)
    program.run()
    for ours, theirs in zip(program.outputs(), results(function, tensors), strict=True):
        scale = theirs.double().nan_to_num(0, 0, 0).abs().median().item() + 1
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def scattered(draw, *shape):
    """Random numbers in a random layout."""
    order = draw.sample(range(len(shape)), len(shape))
    return torch.randn([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(len(shape))])


def sizes(draw, count, choices=(1, 2, 3, 7, 16, 19, 40)):
    return [draw.choice(choices) for _ in range(count)]


UNARY = {
    **{
        name: getattr(torch, name)
        for name in [
            "neg",
            "abs",
            "relu",
            "reciprocal",
            "sqrt",
            "rsqrt",
            "exp",
            "log",
            "log1p",
            "sign",
            "sigmoid",
            "tanh",
        ]
    },
    **{name: getattr(F, name) for name in ["leaky_relu", "softplus", "silu", "logsigmoid"]},
    **{f"power {power}": lambda x, power=power: x**power for power in (2, 3)},
    "softplus with settings": lambda x: F.softplus(x, 2, 5),
    "clamp": lambda x: x.clamp(-1, 20) + x.clamp_min(0) + x.clamp(max=1),
    "with numbers": lambda x: (2 - x) / 3 + torch.add(x, 1, alpha=0.5) * (x > 0) - (x != 1).long(),
    "masked": lambda x: torch.where((x >= 1) | ~(x < -1) & (x <= 0), x, -x).masked_fill(x == 20, 7),
    "in place": lambda x: (x * 1).add_(1).mul_(2).sigmoid_(),
}


@pytest.mark.parametrize("name", UNARY)
def test_a_function_of_each_entry(name, processor):
    check(UNARY[name], torch.cat([SPECIAL, 4 * torch.randn(501)]))


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu(approximate):
    check(lambda x: F.gelu(x, approximate=approximate), torch.linspace(-30, 30, 1001))


@pytest.mark.parametrize("seed", range(12))
def test_products(seed, processor):
    draw = random.Random(seed)
    count, rows, inner, columns = draw.choice([1, 3]), *sizes(draw, 3, (1, 2, 5, 16, 31, 64, 100, 131))
    left, right = scattered(draw, count, rows, inner), scattered(draw, count, inner, columns)
    start = scattered(draw, *draw.choice([(columns,), (rows, 1), (rows, columns), ()]))
    check(lambda *all_: torch.baddbmm(*all_) + torch.addmm(all_[0], all_[1][0], all_[2][0]), start, left, right)


def test_a_factor_that_changes_is_transposed_again():
    def twice(x, weight):
        weight = weight.detach() * 1
        first = x.detach() @ weight.T
        return first + x.detach() @ weight.mul_(2).T

    check(twice, torch.randn(64, 16), torch.randn(32, 16))


@pytest.mark.parametrize("seed", range(8))
def test_sums_softmax_and_norms(seed, processor):
    draw = random.Random(seed)
    shape = draw.choice([2, 5, 33]), *sizes(draw, 2)
    dim, dims, keepdim = draw.randrange(-3, 3), draw.sample(range(-3, 0), draw.randint(1, 3)), draw.random() < 0.5
    x = scattered(draw, *shape)
    check(lambda x: x.sum(dims, keepdim) + x.mean(dims, keepdim) + x.sum() * x.mean(), x, tolerance=1e-4)
    check(lambda x: x.softmax(dim) + x.log_softmax(dim), x)
    affine = [torch.randn(shape[1:]) for _ in range(draw.randrange(3))]
    check(lambda x, *affine: F.layer_norm(x, shape[1:], *affine), x, *affine, tolerance=1e-3)

    def batch_norm(x, *affine):
        statistics = torch.ones(2, shape[1])
        return F.batch_norm(x, *statistics, *affine, training=True) + statistics.sum(0)[:, None]

    check(batch_norm, x, *[torch.randn(shape[1]) for _ in affine], tolerance=1e-3)


def test_softmax_keeps_nan_and_infinity():
    scores = torch.stack([SPECIAL, SPECIAL.roll(1), torch.full_like(SPECIAL, -math.inf)], 1)
    check(lambda x: torch.cat([x.softmax(1), x.log_softmax(1)]).detach(), scores)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_losses(reduction, processor):
    scores, labels, weights = torch.randn(37, 5), torch.randint(5, (37,)), torch.rand(5)
    check(lambda x, y: F.cross_entropy(x, y, reduction=reduction), scores, labels.where(labels > 0, -100))
    check(lambda x, y: F.cross_entropy(x, y, weights, ignore_index=2, reduction=reduction), scores, labels)
    check(lambda x, y: F.mse_loss(x, y, reduction=reduction), scores, torch.rand(37, 5))
    check(
        lambda x, y: F.binary_cross_entropy_with_logits(x, y, weights, reduction=reduction),
        9 * scores,
        torch.rand(37, 5),
    )


@pytest.mark.parametrize("seed", range(10))
def test_convolutions_and_pooling(seed, processor):
    draw = random.Random(seed)
    count, channels, outputs = sizes(draw, 3, (1, 3, 7, 20))
    window, stride, padding = sizes(draw, 2, (1, 2, 3, 5)), sizes(draw, 2, (1, 1, 2)), sizes(draw, 2, (0, 0, 1, 2))
    images = scattered(draw, count, channels, *sizes(draw, 2, (5, 8, 13)))
    weights = [torch.randn(outputs, channels, *window), torch.randn(outputs)][: draw.randint(1, 2)]
    check(lambda x, *own: F.conv2d(x, *own, stride=stride, padding=padding), images, *weights, tolerance=1e-4)
    with_ties = SPECIAL[torch.randint(len(SPECIAL), images.shape)].contiguous(memory_format=torch.channels_last)
    window = sizes(draw, 2, (1, 2, 3))
    check(lambda x: F.max_pool2d(x, window), with_ties, tolerance=0)
    check(lambda x: F.max_pool2d(x, window, 1), images, left_to_torch=["max_pool2d_with_indices_backward"])


def moved(draw, x, other):
    """One of the ways in which a result is seen through a view, changed, or used twice."""
    dim = draw.randrange(x.dim())
    start = draw.randrange(x.shape[dim])
    ids = torch.tensor([draw.randrange(x.shape[dim]) for _ in range(x.shape[dim])])
    return draw.choice(
        [
            lambda: x.transpose(0, dim) * 2,
            lambda: x.narrow(dim, start, x.shape[dim] - start).tanh(),
            lambda: x[::2] + 1,
            lambda: x[..., 1:] * x[..., :-1] if x.shape[-1] > 1 else -x,
            lambda: x.reshape(x.shape[::-1]) - 1,
            lambda: x.index_select(dim, ids),
            lambda: x + x.sum(dim, keepdim=True) / x.shape[dim],
            lambda: torch.cat([x, -x], dim),
            lambda: torch.stack([x.select(dim, start)] * 2, dim),
            lambda: x * other.mul_(1.5).clone() + other.neg().mul(other.add_(1).clone()),
            lambda: (x * 1).add_(x.select(dim, 0).unsqueeze(dim)),
        ]
    )()


@pytest.mark.parametrize("seed", range(40))
def test_fusing_changes_no_result(seed, monkeypatch):
    def chain(x):
        draw = random.Random(seed)
        other = torch.ones(())
        for _ in range(5):
            x = moved(draw, x, other)
        return x

    monkeypatch.setattr(fusion, "_SMALLEST", 2)
    draw = random.Random(seed)
    check(chain, scattered(draw, *sizes(draw, 3, (2, 4, 6, 17))), left_to_torch=["index_add"], tolerance=1e-4)


def test_a_large_product_of_entries_is_summed_without_being_stored():
    table = torch.randn(50, 100)

    def scores(ids, x):
        return (F.embedding(ids, table) * x.detach()).sum(1)

    tensors = torch.randint(50, (512,)), torch.randn(512, 100)
    check(scores, *tensors)
    graph = record(lambda batch, *_: [scores(*batch)], tensors, Position(active_context()), [])
    assert len(plan.generate(graph)[1]) == 2  # the check of the ids, and all the rest


@pytest.mark.parametrize("bad", [-1, 5, 2**40])
@pytest.mark.parametrize("use", [F.embedding, lambda ids, x: F.nll_loss(x, ids), lambda ids, x: x.index_select(1, ids)])
def test_an_index_out_of_range_stops_the_step(use, bad):
    tensors = torch.arange(5), torch.randn(5, 5)
    program, _ = replayed(use, tensors)
    tensors[0][3] = bad
    program.load(tensors)
    with pytest.raises(IndexError):
        program.run()


def test_every_lowering_names_a_kernel_of_torch():
    for name in LOWERINGS:
        packet, overload = name.split(".")
        assert overload in getattr(torch.ops.aten, packet).overloads()
