"""Generated kernels against torch's own, forward and backward, on odd shapes, layouts and values."""

import functools
import math
import random

import numpy as np
import pytest
import torch
from replays import Unchecked, with_gradients
from torch.nn import functional as F

import hogwild
from hogwild.jit.codegen import fusion, threads, tiles
from hogwild.jit.codegen.llvm import engine
from hogwild.jit.codegen.lowerings import LOWERINGS, winograd
from hogwild.jit.codegen.statements import Draw, Loop, Product, Transform
from hogwild.jit.codegen.target import Target
from hogwild.jit.recording import Failure

pytestmark = pytest.mark.skipif(not engine.compiler().target.replaces_torch, reason="this processor gets no such code")
SPECIAL = torch.tensor([0, -0.0, 1, -1, 20, 21, 88, 89, -88, -104, 1e-30, -1e-30, 1e30, math.inf, -math.inf, math.nan])
FLOATS = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])


def check(function, *tensors, left_to_torch=(), tolerance=2e-5, name=""):
    """In float64 the tolerance is a billion times less."""
    replay = Unchecked(with_gradients(function), *tensors)
    assert replay.left_to_torch <= set(left_to_torch)
    for ours, theirs in zip(replay(*tensors), with_gradients(function)(*tensors), strict=True):
        scale = theirs.double().nan_to_num(0, 0, 0).abs().median().item() + 1
        allowed = tolerance * (1e-9 if theirs.dtype == torch.float64 else 1)
        torch.testing.assert_close(
            ours, theirs, rtol=allowed, atol=allowed * scale, equal_nan=True, msg=lambda text: name + text
        )
    return replay


def scattered(draw, *shape):
    """Random numbers in a random layout."""
    order = draw.sample(range(len(shape)), len(shape))
    return torch.randn([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(len(shape))])


def sizes(draw, count, choices=(1, 2, 3, 7, 16, 19, 40)):
    return [draw.choice(choices) for _ in range(count)]


OF_TORCH = "neg abs relu reciprocal sqrt rsqrt exp expm1 log log1p sign sigmoid tanh erf sin cos floor"
UNARY = {
    **{name: getattr(torch, name) for name in OF_TORCH.split()},
    **{name: getattr(F, name) for name in ["leaky_relu", "softplus", "silu", "logsigmoid", "elu", "selu", "relu6"]},
    **{f"power {power}": lambda x, power=power: x**power for power in (2, 3, 0.7, -1.5)},
    "softplus with settings": lambda x: F.softplus(x, 2, 5),
    "clamp": lambda x: x.clamp(-1, 20) + x.clamp_min(0) + x.clamp(max=1),
    "with numbers": lambda x: (2 - x) / 3 + torch.add(x, 1, alpha=0.5) * (x > 0) - (x != 1).long(),
    "masked": lambda x: torch.where((x >= 1) | ~(x < -1) & (x <= 0), x, -x).masked_fill(x == 20, 7),
    "in place": lambda x: (x * 1).add_(1).mul_(2).sigmoid_(),
}


@FLOATS
def test_functions_of_each_entry(dtype, processor):
    x = torch.cat([SPECIAL, 4 * torch.randn(501), 1e3 * torch.randn(40), 1e12 * torch.randn(9)]).to(dtype)
    for name, function in UNARY.items():
        if dtype == torch.float64 and "." in name:  # such a power is left to torch
            continue
        check(
            function, x[~x.isnan()] if name in ("relu6", "elu", "selu") else x, name=name
        )  # torch's slope at NaN varies


@FLOATS
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu(approximate, dtype):
    check(lambda x: F.gelu(x, approximate=approximate), torch.linspace(-30, 30, 1001, dtype=dtype))


@pytest.mark.parametrize("function", [F.mish, F.glu, lambda x: F.threshold(x, 0.1, 2), torch.logit])
def test_a_function_without_a_lowering_is_decomposed(function):
    replay = check(function, torch.rand(9, 8))
    assert any(f"{kernel.overloadpacket.__name__}.default" not in LOWERINGS for kernel in replay.kernels)


@pytest.mark.parametrize("seed", range(12))
def test_products(seed, processor):
    draw = random.Random(seed)
    count, rows, inner, columns = draw.choice([1, 3]), *sizes(draw, 3, (1, 2, 5, 16, 31, 64, 100, 131))
    left, right = scattered(draw, count, rows, inner), scattered(draw, count, inner, columns)
    start = scattered(draw, *draw.choice([(columns,), (rows, 1), (rows, columns), ()]))
    tensors = [tensor if seed % 3 else tensor.double() for tensor in (start, left, right)]
    check(lambda *all_: torch.baddbmm(*all_) + torch.addmm(all_[0], all_[1][0], all_[2][0]), *tensors)


def test_a_long_sum_of_products_goes_in_blocks(processor):
    replay = check(torch.addmm, torch.randn(70), torch.randn(9, 2000), torch.randn(2000, 70), tolerance=1e-4)
    assert sum(isinstance(statement, Product) for statement in replay.statements) > 3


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


@pytest.mark.parametrize("seed", range(24))
def test_convolutions(seed, processor):
    draw = random.Random(seed)
    dims, is_transposed = draw.choice([1, 2, 2]), draw.random() < 0.3
    count, channels, outputs = sizes(draw, 3, (1, 3, 8, 16, 32))
    groups = draw.choice([1, 1, 2, channels])
    channels, outputs = (channels, channels) if groups > 2 else (groups * channels, groups * outputs)
    window, stride = sizes(draw, dims, (1, 2, 3, 5)), sizes(draw, dims, (1, 1, 2, 3))
    settings = {"stride": stride, "padding": sizes(draw, dims, (0, 0, 1, 2)), "dilation": sizes(draw, dims, (1, 1, 2))}
    settings |= {"groups": groups} | ({"output_padding": [step - 1 for step in stride]} if is_transposed else {})
    shape = (channels, outputs // groups) if is_transposed else (outputs, channels // groups)
    tensors = [
        scattered(draw, count, channels, *sizes(draw, dims, (9, 12, 17))),
        torch.randn(*shape, *window),
        torch.randn(outputs),
    ]
    convolve = getattr(F, f"conv{'_transpose' * is_transposed}{dims}d")
    tensors = [tensor.double() if seed % 4 == 0 else tensor for tensor in tensors[: draw.randint(2, 3)]]
    check(
        lambda *given: convolve(*given, **settings).tanh().flatten(1),
        *[0.1 * tensor for tensor in tensors],
        tolerance=3e-4,
    )


@pytest.mark.parametrize("seed", range(8))
def test_winograds_convolutions(seed, processor, monkeypatch):
    monkeypatch.setattr(winograd, "is_faster", lambda *_: True)
    draw = random.Random(seed)
    channels, outputs = sizes(draw, 2, (16, 32))
    is_transposed = seed % 3 == 0
    tensors = [
        scattered(draw, draw.choice((1, 7, 16, 24)), channels, *sizes(draw, 2, (6, 7, 10, 16))),
        torch.randn(*((channels, outputs) if is_transposed else (outputs, channels)), 3, 3) / 12,
        torch.randn(outputs),
    ]
    tensors = [tensor.double() if seed == 4 else tensor for tensor in tensors[: 2 + seed % 2]]
    convolve = F.conv_transpose2d if is_transposed else F.conv2d
    padding = sizes(draw, 2, (0, 0, 1, 2))
    replay = check(lambda *given: convolve(*given, padding=padding).tanh(), *tensors, tolerance=3e-4)
    assert any(isinstance(statement, Transform) for statement in replay.statements)


@pytest.mark.parametrize("seed", range(4))
def test_pooling(seed, processor):
    draw = random.Random(seed)
    images = scattered(draw, *sizes(draw, 2, (1, 3, 20)), *sizes(draw, 2, (5, 8, 13)))
    with_ties = SPECIAL[torch.randint(len(SPECIAL), images.shape)].contiguous(memory_format=torch.channels_last)
    window = sizes(draw, 2, (1, 2, 3))
    check(lambda x: [F.max_pool2d(x, window), F.max_pool2d(x, 3, 2, 1)], with_ties, tolerance=0)
    check(lambda x: [F.max_pool2d(x, window, 1), F.max_pool2d(x[0], window), F.avg_pool2d(x, 3, 2, 1)], images)


def test_a_convolutional_net_stays_channels_last_until_it_is_flattened(processor):
    def net(x, first, second, scale):
        maps = F.batch_norm(F.conv2d(x, first), None, None, scale, training=True).relu_()
        maps = torch.cat([maps, F.conv2d(maps, second, padding=1)], 1)[:, 3:, 1:]
        return F.max_pool2d(maps, 2).flatten(1), maps.cumsum(1)

    tensors = torch.randn(8, 3, 15, 14), torch.randn(16, 3, 3, 3), torch.randn(16, 16, 3, 3), torch.randn(16)
    check(net, *tensors, left_to_torch=["cumsum"], tolerance=1e-3)


@pytest.mark.parametrize("kind", ["causal", "mask", "an empty row"])
def test_attention(kind, processor):
    mask = torch.rand(2, 1, 19, 19) < 0.7
    mask[0, 0, 3] = kind != "an empty row"
    settings = {"is_causal": True, "scale": 0.3} if kind == "causal" else {"attn_mask": mask}

    def attend(x):
        return F.scaled_dot_product_attention(*x.view(2, 19, 3, 4, 8).permute(2, 0, 3, 1, 4), **settings)

    check(attend, torch.randn(2, 19, 96), tolerance=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.nn.LSTM(5, 20, 2, bidirectional=True),
        lambda: torch.nn.LSTM(5, 7, bias=False, batch_first=True),
        lambda: torch.nn.GRU(5, 20, batch_first=True),
        lambda: torch.nn.GRU(5, 7, 2, bias=False, bidirectional=True).double(),
    ],
)
@pytest.mark.parametrize("shape", [(1, 1), (6, 9), (24, 16)])
def test_recurrent_nets(build, shape, processor):
    layer = build()
    names = [name for name, _ in layer.named_parameters()]

    def run(x, *weights):
        kind = getattr(torch, type(layer).__name__.lower())
        count = x.shape[0 if layer.batch_first else 1]
        state = x.sum() * torch.full((layer.num_layers * (1 + layer.bidirectional), count, layer.hidden_size), 0.01).to(
            x.dtype
        )
        states = (state, -state) if kind is torch.lstm else state
        return kind(x, states, weights, layer.bias, layer.num_layers, 0.0, True, layer.bidirectional, layer.batch_first)

    weights = [getattr(layer, name).detach() for name in names]
    replay = check(run, torch.randn(*shape, 5).to(weights[0].dtype) / shape[0], *weights, tolerance=3e-4)
    assert sum(isinstance(statement, Loop) for statement in replay.statements) >= 2


def test_a_wide_recurrent_net_shares_each_product_among_threads():
    weights = [weight.detach() for weight in torch.nn.GRU(5, 256).parameters()]
    first = torch.randn(1, 16, 256)
    replay = check(
        lambda x, *given: torch.gru(x, given[0], given[1:], True, 1, 0.0, True, False, False),
        torch.randn(4, 16, 5),
        first,
        *weights,
        tolerance=1e-4,
    )
    steps = [step for step in replay.recording.plan.steps if isinstance(getattr(step, "statement", None), Loop)]
    assert steps and all(len(step.calls) > 4 for step in steps)


def test_a_gru_with_dropout_and_a_gradient_of_its_gradient():
    def penalty(x, *weights):
        states = torch.gru(x, x.new_zeros(2, 3, 4), weights, True, 2, 0.5, True, False, False)[0]
        return torch.autograd.grad(states.sum(), x, create_graph=True)[0].square()

    tensors = torch.randn(5, 3, 2), *[weight.detach() for weight in torch.nn.GRU(2, 4, 2).parameters()]
    outcomes = []
    for function in (Unchecked(with_gradients(penalty), *tensors), with_gradients(penalty)):
        torch.manual_seed(1)
        outcomes.append(function(*tensors))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("used", [0, 1, 623, 700])
def test_draws_are_torchs_own(used, processor):
    def draw(x):
        return (
            F.dropout(x, 0.3),
            F.dropout(x.T, 0.6),
            torch.rand(7, 3),
            torch.randn_like(x),
            torch.randn(16),
            torch.rand(1),
        )

    x = torch.randn(37, 41)
    replay = Unchecked(draw, x)
    outcomes = []
    for function in (replay, draw):
        torch.manual_seed(3)
        torch.rand(used)
        outcomes.append([*function(x), torch.get_rng_state()])
    torch.testing.assert_close(*outcomes, rtol=1e-5, atol=1e-5)
    assert any(isinstance(statement, Draw) for statement in replay.statements)


def test_any_number_of_threads_gives_the_same_bits():
    def net(images, filters, weights, ids):
        maps = F.conv2d(images, filters, padding=1).tanh()
        scores = F.layer_norm(maps.flatten(1), [32 * 144]) @ weights
        return F.cross_entropy(scores, ids) + F.embedding(ids, weights).sum() + maps.square().mean()

    tensors = (
        torch.randn(48, 32, 12, 12),
        torch.randn(32, 32, 3, 3) / 17,
        torch.randn(32 * 144, 50),
        torch.randint(50, (48,)),
    )
    replay = check(net, *tensors, tolerance=1e-3)
    results = []
    for count in (1, 2, 3, 7):
        with threads.using(count):
            results.append(replay(*tensors))
    assert len(threads._team.helpers) == 6
    before = torch.get_num_threads()
    for count in (2, 5):
        torch.set_num_threads(count)
        threads._team.openmp_board[:] = 0
        threads._team.crowded_until = 0
        try:
            results.append(replay(*tensors))
            with pytest.raises(Failure):
                replay(*tensors[:3], tensors[3] + 50)
        finally:
            torch.set_num_threads(before)
        assert threads._team.openmp_board.any() or not threads._openmp
    assert all(all(map(torch.equal, results[0], other)) for other in results)
    assert any(isinstance(statement, Transform) for statement in replay.statements)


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
    check(chain, scattered(draw, *sizes(draw, 3, (2, 4, 6, 17))), tolerance=1e-4)


def test_a_large_product_of_entries_is_summed_without_being_stored():
    table = torch.randn(50, 100)

    def scores(ids, x):
        return (F.embedding(ids, table) * x.detach()).sum(1)

    tensors = torch.randint(50, (512,)), torch.randn(512, 100)
    check(scores, *tensors)
    assert len(Unchecked(scores, *tensors).statements) == 2  # the check of the ids, and all the rest


@pytest.mark.parametrize("bad", [-1, 5, 2**40])
@pytest.mark.parametrize("use", [F.embedding, lambda ids, x: F.nll_loss(x, ids), lambda ids, x: x.index_select(1, ids)])
def test_an_index_out_of_range_stops_the_step(use, bad):
    tensors = torch.arange(5), torch.randn(5, 5)
    replay = Unchecked(use, *tensors)
    tensors[0][3] = bad
    with pytest.raises(Failure):
        replay(*tensors)


def test_every_lowering_names_a_kernel_of_torch():
    for name in LOWERINGS:
        packet, overload = name.split(".")
        packets = [
            getattr(space, packet + end, None) for space in (torch.ops.aten, torch.ops.hogwild) for end in ("", "_")
        ]
        assert any(hasattr(found, overload) for found in packets), name


@pytest.mark.parametrize("bias", [0.0, 0.1])
def test_the_plain_sum_takes_winograds_place_where_exact_zeros_matter(bias):
    layer = torch.nn.Conv2d(32, 32, 3)
    layer.bias.data.fill_(bias)
    images = torch.randn(32, 32, 18, 18) * (torch.rand(32, 1, 18, 18) < 0.05)

    def gradient(images):
        return torch.autograd.grad(layer(images).relu().sum(), layer.bias)[0]

    step = hogwild.jit(gradient)
    for _ in range(8):
        torch.testing.assert_close(step(images), gradient(images), rtol=1e-3, atol=0)
    assert step.replayed_share > 0.5 and ("transform" in step.statements()) == bool(bias)


@pytest.mark.parametrize("terms", [9, 900])
@pytest.mark.parametrize("relu", [torch.relu, torch.relu_])
def test_a_relu_is_a_part_of_its_product(relu, terms, processor):
    left = torch.randn(13, terms)
    left[3, 2] = math.nan
    replay = Unchecked(lambda *given: relu(torch.mm(*given)), left, right := torch.randn(terms, 35))
    torch.testing.assert_close(replay(left, right), (left @ right).relu(), equal_nan=True, atol=1e-4, rtol=1e-4)
    is_fused = any(getattr(statement, "is_rectified", False) for statement in replay.statements)
    assert is_fused or terms > 9  # a long sum goes in blocks, of which only the last may be rectified


def test_a_variance_far_from_zero_keeps_its_digits():
    x = 1e6 + torch.randn(5, 60)
    torch.testing.assert_close(Unchecked(lambda x: x.std(1), x)(x), x.double().std(1).float())


def test_a_product_that_is_only_transposed_is_computed_the_other_way_round(processor):
    left, right = torch.randn(3, 16, 100), torch.randn(3, 16, 48)
    replay = check(lambda left, right: (left.detach().mT @ right.detach()).mT.contiguous(), left, right)
    assert len(replay.statements) == 1 or not engine.compiler().target.has_masks


def test_a_product_that_is_only_copied_is_written_where_the_copy_would_go(processor):
    left, right, above = torch.randn(3, 9, 20), torch.randn(3, 20, 32), torch.randn(5, 32)
    replay = check(lambda a, b, c: torch.cat([c, (a.detach() @ b.detach()).flatten(0, 1)]).detach(), left, right, above)
    assert len(replay.statements) == 2


def test_a_few_rows_times_a_large_matrix(processor):
    check(
        lambda left, right: left.detach() @ right.detach(), torch.randn(9, 700), torch.randn(700, 801), tolerance=1e-4
    )


@pytest.mark.parametrize("has_fast_blas", [False, True])
def test_torch_keeps_the_calls_that_it_computes_faster(has_fast_blas, monkeypatch):
    def left_to_torch(function, *shapes):
        tensors = [torch.randn(shape) for shape in shapes]
        return check(function, *tensors, left_to_torch=everything, tolerance=1e-3).left_to_torch

    monkeypatch.setattr(Target, "has_fast_blas", has_fast_blas)
    convolutions = {"convolution", "convolution_backward"}
    everything = {"mm", *convolutions}
    grouped = functools.partial(F.conv2d, groups=8)
    assert left_to_torch(grouped, (16, 32, 14, 14), (32, 4, 3, 3)) == convolutions
    assert left_to_torch(grouped, (2, 32, 8, 8), (32, 4, 3, 3)) == set()
    assert left_to_torch(torch.mm, (1, 1024), (1024, 1024)) == {"mm"}
    assert left_to_torch(torch.mm, (128, 1024), (1024, 1024)) == ({"mm"} if has_fast_blas else set())


def test_a_large_kernel_of_torch_gets_the_workers_threads(monkeypatch):
    tensors = torch.randn(1, 1024), torch.randn(1024, 1024)
    replay = Unchecked(torch.mm, *tensors)
    counts = []
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    with threads.using(37):
        torch.testing.assert_close(replay(*tensors), torch.mm(*tensors))
    assert counts == [37, torch.get_num_threads()]


@FLOATS
@pytest.mark.parametrize("seed", range(4))
def test_tiles_that_are_fitted_to_a_product(seed, dtype, processor, monkeypatch):
    monkeypatch.setattr(tiles, "_CYCLES_FOR_A_KERNEL", 0)
    monkeypatch.setattr(Target, "splits_vectors", engine.compiler().target.has_free_masks)
    rows, columns = [(5, 20), (10, 100), (50, 36), (9, 19)][seed]
    assert tiles._tile_for(np.dtype("f"), 5, 20, 1, engine.compiler().target).height in (3, 5)
    check(F.linear, *(torch.randn(shape, dtype=dtype) for shape in [(rows, 33), (columns, 33), columns]))
