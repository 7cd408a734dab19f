"""What one ATen call means as a problem."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

from kernelproof.errors import InputError, Unsupported
from kernelproof.numerics.formats import BOOL, F32, F64, I8
from kernelproof.numerics.tensor_spec import TensorSpec
from kernelproof.ops import make_problem
from kernelproof.plan.case import Case
from kernelproof.plan.shapes.tensors import Tensor, parse_argument, placement, type_of_code

Arguments = Mapping[str, Any]
Fields = dict[str, object]
_DENSE = (
    "cases whose id ends in #dense had strides that kernelproof cannot express, so they are checked on dense operands"
)


def _matmul(given: Arguments) -> tuple[str, Fields, Arguments]:
    a, b, c = given["a"].as_rank(3), given["b"].as_rank(3), given.get("c")
    (batch, m, k), n = a.shape, b.shape[2]
    fields: Fields = {"m": m, "n": n, "k": k, "batch": batch, "dtype": a.format, "dtype_b": b.format}
    fields |= {"out": type_of_code(given["out"])} if given.get("out") else {}
    tensors, beta = {"a": a, "b": b}, 1 if given.get("beta") is None else given["beta"]
    fields["alpha"] = 1 if given.get("alpha") is None else given["alpha"]
    if c and beta == 1 and c.as_rank(3).shape == (1, 1, n) and a.format is not I8:
        fields["bias"] = c.format
    elif c:
        fields |= {"beta": beta, "c": "separate"}
        tensors["c"] = c
    if "gelu" in given:
        fields["act"] = "gelu_tanh" if given["gelu"] else "relu"
    if "scale_a" in given:
        fields |= {"scale": _scaling(given["scale_a"], m, k), "scale_b": _scaling(given["scale_b"], n, k)}
        fields |= {"fast_acc": int(bool(given.get("fast"))), "scale_d": int(bool(given.get("scale_d")))}
        fields |= {"bias": given["bias"].format} if given.get("bias") else {}
    shapes = {"a": (batch, m, k), "b": (batch, k, n), "c": (batch, m, n)}
    placed = [placement(letter, tensor, shapes[letter]) for letter, tensor in tensors.items()]
    fields["layout"] = "".join(order for order, _ in placed).ljust(4, "n")
    with contextlib.suppress(InputError):  # Strides that overlap.
        make_problem("matmul", strided := fields | {key: value for _, keys in placed for key, value in keys.items()})
        fields = strided
    return "matmul", fields, tensors


def _scaling(scales: Tensor, length: int, k: int) -> str:
    blocks = -(-k // 128)
    modes = {-(-length // 128) * blocks: "128x128", length * blocks: "1x128", length: "row", 1: "tensor"}
    if scales.type_name != "float" or math.prod(scales.shape) not in modes:
        raise Unsupported(f"kernelproof cannot read the layout of {scales.type_name} scales from a trace")
    return modes[math.prod(scales.shape)]


def _conv(given: Arguments) -> tuple[str, Fields, Arguments]:
    x, w, groups, transposed = given["x"], given["w"], given["groups"], bool(given["transposed"])
    fields: Fields = {"n": x.shape[0], "c": x.shape[1], "k": w.shape[1] * groups if transposed else w.shape[0]}
    per_axis = {"size": x.shape[2:], "filter": w.shape[2:]}
    per_axis |= {key: given[key] for key in ("stride", "padding", "dilation", *["output_padding"] * transposed)}
    fields |= {key: "x".join(map(str, sizes)) for key, sizes in per_axis.items()}
    fields |= {"dtype": x.format, "groups": groups, "transposed": int(transposed), "layout": x.image_layout}
    # A filter of one tap lies the same either way.
    fields["layout_w"] = w.image_layout if math.prod(w.shape[2:]) > 1 < w.shape[1] else x.image_layout
    fields |= {"layout_out": given["grad"].image_layout} if "grad" in given else {}
    backward = _wanted(given, ("x", "w", "bias"))
    return "conv", fields | {"bias": int(bool(given.get("bias")) or "bias" in backward), "backward": backward}, given


def _attention(given: Arguments) -> tuple[str, Fields, Arguments]:
    if given.get("dropout"):
        raise Unsupported("kernelproof cannot check attention with dropout")
    tensors = {name: given[name].as_rank(4) for name in ("q", "k", "v", "grad", "mask") if given.get(name)}
    q, k, v = (tensors[name] for name in "qkv")
    if len(q.shape) > 4 or q.shape[0] != k.shape[0]:
        raise Unsupported("kernelproof cannot check attention with several batch axes, or a broadcast one")
    fields: Fields = dict(zip(("batch", "heads", "len", "dim"), q.shape, strict=True))
    repeated = k.shape[1] > 1 and k.strides[1] == v.strides[1] == 0
    fields |= {"kv_heads": 1 if repeated else k.shape[1], "broadcast": int(repeated), "kv_len": k.shape[2]}
    fields |= {
        "v_dim": v.shape[3],
        "dtype": q.format,
        "causal": int(bool(given.get("causal"))),
        "layout": q.order("bhld"),
    }
    if given.get("scale") is not None and not math.isclose(given["scale"], q.shape[3] ** -0.5):
        fields["scale"] = given["scale"]
    if mask := tensors.get("mask"):
        axes = zip("bhq", mask.shape, mask.strides, strict=False)
        fields["mask"] = "bool" if mask.format is BOOL else "add"
        fields["mask_axes"] = "".join(letter for letter, length, stride in axes if length > 1 and stride) + "k"
    if "grad" in tensors:
        fields |= {"backward": 1, "layout_grad": tensors["grad"].order("bhld")}
    return "attention", fields, {name: tensor for name, tensor in tensors.items() if name != "mask"}


def _norm_fields(given: Arguments, *, biased: bool = True) -> Fields:
    x, weight = given["x"], given.get("weight")
    backward = _wanted(given, ("x", "weight", "bias")[: 2 + biased])
    bias = bool(given.get("bias")) or "bias" in backward or (backward == "1" and biased and bool(weight))
    fields: Fields = {"dtype": x.format, "weight": int(bool(weight)), "bias": int(bias), "backward": backward}
    fields |= {"params": weight.format} if weight else {}
    return fields | ({"eps": given["eps"]} if given.get("eps") else {})


def _row_norm(op: str) -> Callable[[Arguments], tuple[str, Fields, Arguments]]:
    def meaning(given: Arguments) -> tuple[str, Fields, Arguments]:
        x = given["x"]
        split = len(x.shape) - len(given["shape"])
        fields = _norm_fields(given, biased=op == "layer_norm")
        fields |= {"rows": math.prod(x.shape[:split]), "cols": (cols := math.prod(x.shape[split:]))}
        if op == "rms_norm" and "grad" not in given:
            fields.setdefault("eps", 2 * (F64 if x.format is F64 else F32).roundoff)
        matrix = x.merged(split) or Tensor((2, 2), (0, 0), x.type_name)
        if 0 < matrix.strides[0] < matrix.strides[1]:
            fields["layout"] = "t"
        elif matrix.shape[0] > 1:
            fields["pad"] = max(matrix.strides[0] - cols, 0)
        return op, fields, {"x": matrix}

    return meaning


def _image_norm(given: Arguments) -> tuple[str, Fields, Arguments]:
    x, grouped = given["x"], "groups" in given
    size = x.shape[2:] if 2 < len(x.shape) < 6 else [math.prod(x.shape[2:])]
    fields = _norm_fields(given) | {"n": x.shape[0], "c": x.shape[1], "size": "x".join(map(str, size))}
    fields |= {"layout": x.image_layout} | ({"layout_grad": given["grad"].image_layout} if "grad" in given else {})
    tensors = given if len(size) == len(x.shape) - 2 else {}
    if grouped:
        return "group_norm", fields | {"groups": given["groups"]}, tensors
    fields["training"] = int(given.get("training", True))
    if fields["training"] and given.get("mean") and "grad" not in given:
        fields |= {"running": 1, "momentum": given["momentum"]}
    return "batch_norm", fields, tensors


def _wanted(given: Arguments, names: tuple[str, ...]) -> str:
    if "grad" not in given:
        return "0"
    return "+".join(name for name, wanted in zip(names, given.get("wanted") or (), strict=False) if wanted) or "1"


_WINDOW = "stride padding dilation transposed output_padding groups"
_SDPA = "aten::_scaled_dot_product"
# The names of each call's arguments. `out` is a type, which only some overloads have.
SIGNATURES: dict[str, tuple[Callable[[Arguments], tuple[str, Fields, Arguments]], str]] = {
    **dict.fromkeys(("aten::mm", "aten::bmm", "aten::_int_mm"), (_matmul, "a b out")),
    **dict.fromkeys(
        ("aten::addmm", "aten::addmm_", "aten::baddbmm", "aten::baddbmm_"), (_matmul, "c a b out beta alpha")
    ),
    "aten::_addmm_activation": (_matmul, "c a b beta alpha gelu"),
    "aten::_scaled_mm": (_matmul, "a b scale_a scale_b bias scale_d out fast"),
    **dict.fromkeys(("aten::convolution", "aten::_convolution"), (_conv, f"x w bias {_WINDOW}")),
    "aten::convolution_backward": (_conv, f"grad x w _ {_WINDOW} wanted"),
    "aten::scaled_dot_product_attention": (_attention, "q k v mask dropout causal scale"),
    f"{_SDPA}_flash_attention": (_attention, "q k v dropout causal _ scale"),
    f"{_SDPA}_flash_attention_for_cpu": (_attention, "q k v dropout causal mask scale"),
    f"{_SDPA}_efficient_attention": (_attention, "q k v mask _ dropout causal scale"),
    f"{_SDPA}_cudnn_attention": (_attention, "q k v mask _ dropout causal _ scale"),
    f"{_SDPA}_flash_attention_backward": (_attention, "grad q k v _ _ _ _ _ _ dropout causal _ _ scale"),
    f"{_SDPA}_flash_attention_for_cpu_backward": (_attention, "grad q k v _ _ dropout causal mask scale"),
    f"{_SDPA}_efficient_attention_backward": (_attention, "grad q k v mask _ _ _ _ dropout _ causal scale"),
    f"{_SDPA}_cudnn_attention_backward": (_attention, "grad q k v _ _ _ _ mask _ _ _ _ dropout causal scale"),
    "aten::native_layer_norm": (_row_norm("layer_norm"), "x shape weight bias eps"),
    "aten::native_layer_norm_backward": (_row_norm("layer_norm"), "grad x shape _ _ weight bias wanted"),
    **dict.fromkeys(("aten::rms_norm", "aten::_fused_rms_norm"), (_row_norm("rms_norm"), "x shape weight eps")),
    "aten::_fused_rms_norm_backward": (_row_norm("rms_norm"), "grad x shape _ weight wanted"),
    "aten::native_group_norm": (_image_norm, "x weight bias _ _ _ groups eps"),
    "aten::native_group_norm_backward": (_image_norm, "grad x _ _ weight _ _ _ groups wanted"),
    **dict.fromkeys(
        ("aten::batch_norm", "aten::native_batch_norm"), (_image_norm, "x weight bias mean _ training momentum eps")
    ),
    "aten::native_batch_norm_backward": (_image_norm, "grad x weight _ _ _ _ training eps wanted"),
    **dict.fromkeys(
        ("aten::cudnn_batch_norm_backward", "aten::miopen_batch_norm_backward"),
        (_image_norm, "x grad weight _ _ _ _ eps"),
    ),
}


def to_case(name: str, dims: Any, types: Any, strides: Any, values: Any, source: str, notes: list[str]) -> Case:
    """The four lists have an item for each argument."""
    lists = (dims, types, strides, values)
    if not all(isinstance(each, list) and len(each) == len(dims) for each in lists):
        raise InputError(f"{name} needs four lists of one length: dimensions, types, strides and values")
    shapes = "+".join("x".join(map(str, each)) for each in dims if each and isinstance(each, list)).replace(" ", "")
    try:
        if name not in SIGNATURES:
            raise Unsupported(f"kernelproof cannot check {name}")
        meaning, signature = SIGNATURES[name]
        arguments, names = list(map(parse_argument, *lists)), signature.split()
        if arguments and isinstance(arguments[-1], Tensor) and len(arguments) > 2 and meaning is _matmul:
            arguments.pop()  # It writes into `out=`.
        if "out" in names and len(arguments) < len(names):
            names.remove("out")
        try:
            op, fields, tensors = meaning(dict(zip(names, arguments, strict=False)))
            problem = make_problem(op, fields)
        except (AttributeError, KeyError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
            why = str(error).partition(";")[0] if isinstance(error, InputError) else "they do not match its signature"
            raise Unsupported(f"kernelproof cannot check these arguments of {name}: {why}") from None
    except Unsupported as error:
        return Case(f"{name.removeprefix('aten::')}:shapes={shapes}", source, str(error))
    seen = (operand for operand in problem.inputs if isinstance(tensors.get(operand.name), Tensor))
    if all(tensors[each.name].lies_as(*_batched_layout(each)) for each in seen):
        return Case.of(problem, source)
    if _DENSE not in notes:
        notes.append(_DENSE)
    return Case(f"{problem}#dense", source)


def _batched_layout(spec: TensorSpec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides of an operand. A matrix has a batch axis here, even if it is the only one."""
    return (spec.folded_shape, spec.folded_strides) if spec.is_matrix else (spec.shape, spec.strides)
