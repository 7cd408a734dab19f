"""What we know of ATen's operators, by the names that `steps.name_of` gives them."""

import torch

from kernelproof.ops.defined.tape.memory import Slot
from kernelproof.ops.defined.tape.steps import Step


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These take nothing from their operands but a shape and a type.
FACTORIES = _names("""
    empty empty_like empty_permuted empty_strided full full_like new_empty new_empty_strided new_full new_ones new_zeros
    ones ones_like scalar_tensor zeros zeros_like
""")
# These move values to places that depend only on shapes, indexes and masks.
MOVES = _names("""
    cat clone constant_pad_nd diag_embed embedding fill flip gather index index_copy index_fill index_select
    lift_fresh_copy masked_fill masked_select repeat roll scatter select_backward select_scatter slice_backward
    slice_scatter stack tril triu unsafe_index unsafe_view where
""")
# These give the same result whether their operands are rounded before them, or their result after them.
KEEP_ORDER = _names("abs amax amin clamp clamp_max clamp_min hardtanh maximum minimum neg relu")
# These only move or pick values. To leave one out makes the bound wider, never wrong.
_EXACT = (FACTORIES | MOVES | KEEP_ORDER) | _names("""
    aminmax argmax argmin ceil copysign cummax cummin eq floor ge gt hardtanh_backward isinf isnan kthvalue le lt max
    max_pool2d_with_indices max_pool3d_with_indices median min mode nan_to_num nanmedian ne round sgn sign sort
    threshold_backward topk trunc view_copy
""")
CASTS = _names("to_copy copy convert_element_type copy_to")
# Kernels take these from a result near 1, as in tanh(x) = 2·sigmoid(2x) - 1, so their error does not shrink with them.
BY_WAY_OF_ONE = _names("cos erf expm1 log1p sin tanh")
POINTWISE = BY_WAY_OF_ONE | _names("add div exp exp2 log log2 mul pow reciprocal rsqrt rsub sigmoid sqrt sub")
# These are not correctly rounded, so over a narrow range of values their errors lean to one side.
APPROXIMATED = POINTWISE - _names("add mul rsub sub")
SUMS = _names("cumprod cumsum index_add index_put mean prod scatter_add sum var")
ADDEND = {"addmm": 0, "addmv": 0, "baddbmm": 0, "convolution": 2}  # Libraries add it to a rounded product.
PRODUCTS = frozenset(ADDEND) | _names("bmm convolution_backward dot mm mv")
# On 16-bit tensors, some of torch's kernels for these round more than once, as x·x·x for a cube or atomic adds do.
_ROUND_INSIDE = _names("convolution convolution_backward cumprod cumsum index_add index_put pow prod rsqrt scatter_add")
# So do those of many composite operators, such as `mse_loss`, whose parts show no such step. These are known not to.
_COMPOSITES_IN_F32 = _names("fused_rms_norm gelu gelu_backward native_layer_norm silu silu_backward softmax")


def is_elementary(name: str) -> bool:
    """Whether we know how an operator rounds. Any other may round inside, in ways that its result does not show."""
    return any(name in names for names in (_EXACT, CASTS, POINTWISE, SUMS, PRODUCTS))


def is_pointwise(step: Step) -> bool:
    return step.name in POINTWISE or step.name in CASTS or torch.Tag.pointwise in step.operator.tags


def moves_values(step: Step) -> bool:
    """Whether a step only moves values, perhaps into a type that holds them all."""
    if step.name in CASTS:
        target, source = step.results[0], step.operands[-1]
        return target is not None and _holds(target, source)
    if step.name == "index_put":
        accumulates = step.arguments[3] if len(step.arguments) > 3 else step.keywords.get("accumulate", False)
        return not accumulates
    return step.name in MOVES


def is_exact(step: Step) -> bool:
    return step.name in _EXACT or moves_values(step)


def rounds_only_once(step: Step) -> bool:
    """Whether torch's own kernels compute a step's 16-bit result in f32 throughout."""
    has_addend = step.name in ADDEND and step.arguments[ADDEND[step.name]] is not None
    return not has_addend and step.name not in _ROUND_INSIDE and step.part_of in ("", *_COMPOSITES_IN_F32)


def read_operands(step: Step) -> list[Slot]:
    """The operands whose values a step uses."""
    if step.name in FACTORIES:
        return []
    return step.operands[-1:] if step.name in CASTS else step.operands


def _holds(target: Slot, source: Slot) -> bool:
    return not source.is_float or target.dtype == source.dtype or target.dtype.itemsize > source.dtype.itemsize
