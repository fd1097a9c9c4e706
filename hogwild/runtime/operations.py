"""Which of torch's kernels keep their meaning when something other than torch's own loop runs them.

A trial sees one batch. It cannot show that an error for a bad value would still be raised, so that is listed here.
"""

from typing import Any

from torch import Tensor

from hogwild.runtime.dispatch import DispatchMode, schema_of

# They accept any values, treat no row or entry specially, and their shapes follow from their arguments' shapes.
_PLAIN = frozenset(
    [
        "mm",
        "bmm",
        "addmm",
        "baddbmm",
        "addbmm",
        "mv",
        "addmv",
        "dot",
        "addr",
        "_trilinear",
        "sum",
        "mean",
        "prod",
        "amax",
        "amin",
        "max",
        "min",
        "var",
        "std",
        "var_mean",
        "std_mean",
        "aminmax",
        "argmax",
        "argmin",
        "any",
        "all",
        "logsumexp",
        "cumsum",
        "cumprod",
        "logcumsumexp",
        "linalg_vector_norm",
        "norm",
        "sort",
        "topk",
        "cat",
        "stack",
        "flip",
        "roll",
        "repeat",
        "tril",
        "triu",
        "diag_embed",
        "trace",
        "constant_pad_nd",
        "copy",
        "copy_",
        "clone",
        "_to_copy",
        "lift_fresh_copy",
        "_unsafe_view",
        "unsafe_split",
        "unsafe_split_with_sizes",
        "fill",
        "fill_",
        "zero_",
        "zeros",
        "ones",
        "full",
        "empty",
        "empty_strided",
        "arange",
        "eye",
        "linspace",
        "scalar_tensor",
        "zeros_like",
        "ones_like",
        "full_like",
        "empty_like",
        "new_zeros",
        "new_ones",
        "new_full",
        "new_empty",
        "new_empty_strided",
        "where",
        "masked_fill",
        "masked_fill_",
        "_softmax",
        "_safe_softmax",
        "_log_softmax",
        "_softmax_backward_data",
        "_log_softmax_backward_data",
        "select_backward",
        "slice_backward",
        "diagonal_backward",
        "unfold_backward",
        "native_layer_norm",
        "native_layer_norm_backward",
        "native_group_norm",
        "native_group_norm_backward",
        "native_batch_norm",
        "native_batch_norm_backward",
        "_native_batch_norm_legit",
        "_native_batch_norm_legit_no_training",
        "_weight_norm_interface",
        "_weight_norm_interface_backward",
        "_prelu_kernel",
        "_prelu_kernel_backward",
        "glu",
        "glu_backward",
        "gelu",
        "gelu_",
        "gelu_backward",
        "elu_",
        "elu_backward",
        "celu_",
        "leaky_relu",
        "leaky_relu_",
        "leaky_relu_backward",
        "hardtanh",
        "hardtanh_",
        "hardtanh_backward",
        "hardswish",
        "hardswish_",
        "hardswish_backward",
        "hardsigmoid",
        "hardsigmoid_backward",
        "hardshrink_backward",
        "softshrink_backward",
        "softplus",
        "softplus_backward",
        "mish_backward",
        "silu_backward",
        "log_sigmoid_forward",
        "log_sigmoid_backward",
        "threshold",
        "threshold_",
        "threshold_backward",
        "mse_loss",
        "mse_loss_backward",
        "smooth_l1_loss",
        "smooth_l1_loss_backward",
        "huber_loss",
        "huber_loss_backward",
        "soft_margin_loss",
        "soft_margin_loss_backward",
        "binary_cross_entropy_with_logits",
        "binary_cross_entropy_backward",
        "convolution",
        "convolution_backward",
        "avg_pool2d",
        "avg_pool2d_backward",
        "_adaptive_avg_pool2d",
        "_adaptive_avg_pool2d_backward",
        "max_pool2d_with_indices",
        "max_pool2d_with_indices_backward",
        "upsample_nearest2d",
        "upsample_nearest2d_backward",
        "reflection_pad1d",
        "reflection_pad2d",
        "pixel_shuffle",
        "pixel_unshuffle",
        "_cdist_forward",
        "_euclidean_dist",
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_flash_attention_for_cpu_backward",
    ]
)
_DIVISIONS = ("div", "div_", "floor_divide", "remainder", "remainder_", "fmod", "fmod_")
# Under vmap these still go through a kernel that checks its indices or targets.
_CHECKED_UNDER_VMAP = frozenset(
    [
        "embedding",
        "gather",
        "index",
        "index_select",
        "index_add",
        "index_add_",
        "index_put",
        "index_put_",
        "scatter",
        "scatter_",
        "scatter_add",
        "scatter_add_",
        "nll_loss_forward",
        "nll_loss2d_forward",
        "binary_cross_entropy",
        "floor_divide",
        "remainder",
        "fmod",
        "div",
    ]
)


def name_of(operation: Any) -> str:
    return operation.overloadpacket.__name__


def is_plain(operation: Any, args: tuple) -> bool:
    schema = schema_of(operation)
    if schema.namespace != "aten" or is_random(operation):
        return False
    if schema.name in _DIVISIONS:  # of whole numbers by 0 is an error
        return not isinstance(args[1], Tensor) or args[0].is_floating_point() or args[1].is_floating_point()
    return schema.is_view or schema.name in _PLAIN or schema.is_pointwise


def can_fail(operation: Any, args: tuple) -> bool:
    """For some values of its tensors. A backward kernel gets only what its forward kernel has accepted."""
    name = name_of(operation)
    if is_random(operation):
        return sum(isinstance(argument, Tensor) for argument in args) > name.endswith(("_", "_like"))
    is_safe = name.endswith("_backward") or name.startswith(("_foreach_", "_is_a", "mkldnn_rnn_layer", "gru_layer"))
    return not (is_safe or is_plain(operation, args))


def is_random(operation: Any) -> bool:
    schema = schema_of(operation)
    return schema.is_seeded and "attention" not in schema.name


class VmapCheck(DispatchMode):
    """Notes the first kernel in its block of which it is not known that `vmap` keeps its meaning."""

    def __init__(self) -> None:
        super().__init__()
        self.unknown: str | None = None
        self._previous = ""

    def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name = name_of(operation)
        if name == "_local_scalar_dense":
            # Vmap refuses to give a value to Python. But it skips torch's own checks of a range, as in one_hot.
            if self._previous in ("min", "max", "aminmax"):
                self.unknown = self.unknown or "a check of a range"
        elif name == "embedding" and any(args[3:4]):
            self.unknown = self.unknown or "scale_grad_by_freq"
        elif not (is_plain(operation, args) or is_random(operation) or name in _CHECKED_UNDER_VMAP):
            self.unknown = self.unknown or name
        self._previous = name
        return operation(*args, **(kwargs or {}))
