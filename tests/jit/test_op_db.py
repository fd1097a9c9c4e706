"""Torch's own samples of its operations, through the lowerings, with values that no recording has seen."""

import math
import warnings

import pytest
import torch
from replays import Unchecked, with_gradients

from hogwild.jit.codegen.llvm import engine
from hogwild.jit.recording import Failure
from hogwild.runtime import nested

pytestmark = pytest.mark.skipif(not engine.compiler().target.replaces_torch, reason="this processor gets no such code")
GROUPS = {
    "arithmetic": (
        "add sub rsub mul div neg abs maximum minimum addcmul addcdiv lerp reciprocal sqrt rsqrt square clamp "
        "clamp_min clamp_max where masked_fill "
    ),
    "functions": (
        "exp expm1 log log2 log10 log1p erf sin cos floor ceil sgn sign sigmoid tanh isnan eq ne lt le gt ge "
        "logical_and logical_or logical_not bitwise_and bitwise_or bitwise_xor bitwise_not "
    ),
    "activations": (
        "F.relu F.leaky_relu F.elu F.softplus F.silu F.gelu F.hardtanh F.hardsigmoid F.hardswish F.logsigmoid "
        "F.mish F.glu "
    ),
    "copies": (
        "zeros_like ones_like full_like new_zeros new_ones new_full fill clone float long bool cat stack select "
        "narrow constant_pad_nd flip repeat tril triu "
    ),
    "indexing": "F.embedding index_select index_add gather scatter scatter_add __getitem__ index_put",
    "reductions": "sum mean var std linalg.vector_norm any all amax amin softmax log_softmax masked.softmax",
    "losses": (
        "F.nll_loss F.cross_entropy F.mse_loss F.l1_loss F.smooth_l1_loss F.huber_loss F.binary_cross_entropy "
        "F.binary_cross_entropy_with_logits "
    ),
    "products": (
        "mm bmm addmm baddbmm mv dot F.linear F.scaled_dot_product_attention F.layer_norm F.batch_norm F.group_norm "
    ),
    "maps": "F.conv1d F.conv2d F.conv_transpose1d F.conv_transpose2d F.avg_pool2d",
}
SAMPLES = 5
VALUES = {
    "others": lambda x: x * torch.rand_like(x),
    "NaN": lambda x: x.masked_fill(torch.rand_like(x) < 0.2, math.nan),
    "minus infinity": lambda x: x.masked_fill(torch.rand_like(x) < 0.2, -math.inf),
    "zeros": lambda x: x.masked_fill(torch.rand_like(x) < 0.5, 0),
}
NOT_SETTLED = {name: ["NaN"] for name in ("F.hardtanh", "F.elu", "F.hardswish")}
NOT_SETTLED["F.scaled_dot_product_attention"] = ["NaN", "minus infinity"]
"""Torch's own result depends on where in a vector or a block such a value falls."""


@pytest.fixture(scope="module")
def op_db():
    with torch.random.fork_rng():
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def function_of(operation, sample):
    """Of the sample's tensors."""
    tensors, objects = [], []
    form = nested.flatten((sample.input, sample.args, sample.kwargs), tensors, objects)
    constant = [not tensor.requires_grad for tensor in tensors]
    operation = getattr(operation, "__wrapped__", operation)

    def function(*given):
        given = [
            tensor.detach() if is_constant else tensor for tensor, is_constant in zip(given, constant, strict=True)
        ]
        first, args, kwargs = nested.rebuild(form, iter(given), iter(objects))
        return operation(first, *args, **kwargs)

    return with_gradients(function), [tensor.detach().clone() for tensor in tensors]


def assert_as_good_as_torchs(found, expected, name):
    """Where torch's own order of operations gives NaN, an infinity is as good."""
    for ours, theirs in zip(found, expected, strict=True):
        if theirs.is_floating_point():
            ours = ours.where(ours.isfinite() | ~theirs.isnan(), math.nan)
        size = theirs.double().nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0
        tolerance = 1e-11 if theirs.dtype == torch.float64 else 2e-4
        options = {"rtol": tolerance, "atol": tolerance * (size + 0.1), "equal_nan": True}
        torch.testing.assert_close(ours, theirs, **options, msg=lambda text: f"{name}: {text}")


@pytest.mark.parametrize("group", GROUPS)
def test_generated_code_does_what_torch_does(group, op_db):
    warnings.simplefilter("ignore")
    for name in GROUPS[group].split():
        generated = 0
        for info in [info for info in op_db if info.name == name.replace("F.", "nn.functional.")]:
            for dtype in {torch.float32, torch.float64, torch.int64, torch.bool} & info.supported_dtypes("cpu"):
                torch.manual_seed(0)
                samples = info.sample_inputs(
                    "cpu", dtype, requires_grad=info.supports_autograd and dtype.is_floating_point
                )
                samples = [
                    sample
                    for sample in samples
                    if not sample.kwargs.get("sparse") and not sample.kwargs.get("dropout_p")
                ]
                samples = [
                    sample
                    for sample in samples
                    if all(0 < part.numel() < 5000 for part in nested.instances(sample.input, torch.Tensor))
                ]
                operation = torch.nn.functional.scaled_dot_product_attention if "attention" in name else info.op
                for index in torch.randperm(len(samples))[: SAMPLES if dtype == torch.float32 else 1].tolist():
                    generated += try_sample(f"{name} {dtype} #{index}", *function_of(operation, samples[index]))
        assert generated, name


def try_sample(name, function, tensors):
    """Whether any of it was generated."""
    try:
        function(*[tensor.clone() for tensor in tensors])
    except RuntimeError:  # it has no gradient in this form
        return False
    replay = Unchecked(function, *tensors)
    for kind, change in VALUES.items():
        given = [
            torch.empty_like(tensor).copy_(change(tensor))
            if tensor.is_floating_point() and (index == 0 or kind == "others")
            else tensor
            for index, tensor in enumerate(tensors)
        ]
        if kind in NOT_SETTLED.get(name.split()[0], ()):
            continue
        try:
            expected = function(*[tensor.clone() for tensor in given])
        except (RuntimeError, IndexError):
            with pytest.raises(Failure):
                replay(*given)
            continue
        if not replay.recording.lines:
            found = replay(*given)
            try:
                assert_as_good_as_torchs(found, expected, f"{name} with {kind}")
            except AssertionError:  # it may be torch that has lost the digits
                exact = function(*[tensor.double() if tensor.is_floating_point() else tensor for tensor in given])
                assert_as_good_as_torchs(
                    found, [part.to(like.dtype) for part, like in zip(exact, expected, strict=True)], name
                )
    return bool(replay.statements) and not replay.left_to_torch
