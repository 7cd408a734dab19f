"""Each operand of a layer or a grouped matmul has a view, an offset and a padding of its own."""

import json
import random
import re
from inspect import Parameter, Signature

import numpy as np
import pytest
from support import on_any_arrays

from kernelproof import InputError, check
from kernelproof.ops import all_operations, parse_problem
from kernelproof.ops.placement import Placed
from kernelproof.verify.bound_backend import BoundBackend
from kernelproof.verify.options import Options
from kernelproof.verify.scripts import write_script

ATTENTION = "attention:batch=2,heads=3,len=5,kv_len=7,dim=4"
BASES = [
    f"{ATTENTION},mask=bool,mask_axes=hk",
    f"{ATTENTION},kv_heads=1,broadcast=1,mask=add,backward=1,layout=blhd",
    "conv:n=2,c=3,k=4,size=6x5,filter=3x2,bias=1",
    "conv:n=1,c=3,k=4,size=6,filter=3,bias=1,backward=1,pad=2",
    "layer_norm:rows=5,cols=9",
    "rms_norm:rows=5,cols=9,backward=1,layout=t",
    "group_norm:n=2,c=6,size=5,groups=2,backward=1,offset=1",
    "batch_norm:n=3,c=4,size=2x3,running=1",
    "batch_norm:n=3,c=4,size=2x3,training=0,layout=nhwc",
    "matmul:n=9,k=6,groups=3+0+5",
    "matmul:m=4,n=9,groups=3+0+5,group_axis=k,layout=tn",
]


def placed(line, rng, share=0.5):
    problem, fields = parse_problem(line), {}
    for name in problem.operands:
        words = [word for word in ("step", "reversed", "transposed") if rng.random() < share]
        words += ["broadcast"] if name == "mask" and rng.random() < share else []
        fields[f"view_{name}"] = "+".join(words) or "plain"
        fields |= {f"{key}_{name}": "3" for key in ("pad", "offset") if rng.random() < share}
    return problem.from_fields(problem.fields() | fields)


def writing_outputs(problem, right):
    """A kernel that takes every output as an argument."""
    names = [spec.name for spec in problem.outputs if spec.name not in problem.in_place]

    def kernel(*operands, **keywords):
        outputs = [keywords.pop(name) for name in names]
        found = right(*operands, **keywords)
        for output, values in zip(outputs, found if problem.differentiated else [found], strict=True):
            output[...] = values

    named = [*names, "grad"] if problem.differentiated else names
    kinds = {"operands": Parameter.VAR_POSITIONAL, **dict.fromkeys(named, Parameter.KEYWORD_ONLY)}
    kernel.__signature__ = Signature([Parameter(*each) for each in (*kinds.items(), ("rest", Parameter.VAR_KEYWORD))])
    return kernel


@pytest.mark.parametrize("line", BASES)
def test_the_numpy_kernel_passes_wherever_its_operands_lie(line):
    for seed in range(4):
        problem = placed(line, random.Random(seed))
        right = problem.op.numpy_kernel(problem)
        verdict = check(right if "groups=3" in line else writing_outputs(problem, right), problem)
        assert (verdict.passed, verdict.findings.unguarded) == (True, ()), verdict


@pytest.mark.parametrize(
    ("keys", "name", "shape", "strides", "offset"),
    [
        ("view_k=step,offset_k=5", "k", (2, 3, 7, 4), (168, 56, 8, 2), 5),
        ("view_k=transposed,pad_k=1", "k", (2, 3, 7, 4), (96, 32, 1, 8), 0),
        ("view_q=reversed", "q", (2, 3, 5, 4), (1, 2, 6, 30), 0),
        ("view_q=reversed", "v", (2, 3, 7, 4), (84, 28, 4, 1), 0),
        ("layout_out=blhd,pad_out=2", "out", (2, 3, 5, 4), (90, 6, 18, 1), 0),
        ("pad=1,pad_v=0,offset=2", "v", (2, 3, 7, 4), (84, 28, 4, 1), 2),
        ("backward=1,view_k=transposed", "dk", (2, 3, 7, 4), (84, 28, 4, 1), 0),
        ("mask=bool,view_mask=broadcast+transposed", "mask", (2, 3, 5, 7), (0, 0, 1, 5), 0),
    ],
)
def test_keys_give_these_strides(keys, name, shape, strides, offset):
    spec = parse_problem(f"{ATTENTION},{keys}").operands[name]
    assert (spec.shape, spec.strides, spec.offset) == (shape, strides, offset)


@pytest.mark.parametrize("line", BASES)
@pytest.mark.slow
def test_one_layout_has_one_id(line):
    rng, ids = random.Random(0), {}
    for _ in range(150):
        problem = placed(line, rng, share=rng.choice([0.03, 0.1, 0.9]))
        assert parse_problem(str(problem)) == problem == problem.from_fields(problem.fields(defaults=True))
        if all(1 not in spec.shape for spec in problem.operands.values()):
            layout = tuple((spec.shape, spec.strides, spec.offset) for spec in problem.operands.values())
            assert ids.setdefault(layout, str(problem)) == str(problem)


@pytest.mark.parametrize(
    ("line", "keys", "spelled"),
    [
        (ATTENTION, "view_k=transposed", "layout_k=bhdl"),
        (ATTENTION, "pad_q=3,pad_k=3,pad_v=3", "pad=3"),
        (ATTENTION, "pad=3,pad_q=0", "pad_k=3,pad_v=3"),
        (f"{ATTENTION},mask=add,mask_axes=bhqk", "view_mask=broadcast", "view_mask=plain"),
        ("layer_norm:rows=5,cols=9", "view_x=reversed,pad_weight=1,view_bias=transposed", "layout=t"),
        ("matmul:n=9,k=6,groups=3+5", "view_b=transposed", "layout=nt"),
    ],
)
def test_keys_that_say_the_same_give_the_same_id(line, keys, spelled):
    assert str(parse_problem(f"{line},{keys}")) == str(parse_problem(f"{line},{spelled}"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("view_mask=step", "view_mask describes mask, which this problem does not have; give mask=bool"),
        ("pad_grad=1", "give backward=1"),
        ("backward=q,offset_dk=1", "backward must ask for the gradient of k"),
        ("backward=1,layout_out=blhd", "the outputs of a backward problem are its gradients"),
        ("backward=1,view_grad=broadcast", "only a mask can be broadcast"),
        ("view_q=flip", "unknown value 'flip'"),
    ],
)
def test_a_key_that_cannot_apply_says_why(keys, message):
    with pytest.raises(InputError, match=message):
        parse_problem(f"{ATTENTION},{keys}")


def test_each_operand_has_keys_that_name_it():
    for op in all_operations():
        named = {each.operand for each in op.schema.keys.values()}
        assert parse_problem(f"{op.name}:{op.probe}").operands.keys() <= named


def test_a_class_with_padded_operands_is_told_which_keys_it_lacks():
    with pytest.raises(TypeError, match=r"Softmax has padded=\('x',\), so it must declare `pad: int"):

        class Softmax(Placed, padded=("x",)):
            pass


def test_a_write_into_an_outputs_padding_fails():
    problem = parse_problem("layer_norm:rows=5,cols=9,pad_out=2")
    right = problem.op.numpy_kernel(problem)

    def kernel(x, out, **keywords):
        out[...] = right(x, **keywords)
        np.lib.stride_tricks.as_strided(out, (1, 10), out.strides)[0, 9] = 0

    assert "in its padding, at offset 9" in check(kernel, problem).reason


def test_a_kernel_that_ignores_the_stride_of_its_weight_fails():
    def kernel(x, weight, bias, eps):
        return right(x, weight=np.lib.stride_tricks.as_strided(weight, (9,), (4,)), bias=bias, eps=eps)

    problem = parse_problem("layer_norm:rows=5,cols=9")
    right = problem.op.numpy_kernel(problem)
    assert check(kernel, problem)
    assert not check(kernel, f"{problem},view_weight=step")


def test_a_selection_has_these_keys_only_if_it_names_one():
    problem = parse_problem(f"{ATTENTION},view_k=step")
    assert (problem.is_asked_for({"dtype": ["f32"]}), problem.is_asked_for({"view_k": ["step"]})) == (False, True)
    assert parse_problem(f"{ATTENTION},pad=1").is_asked_for({})


@pytest.mark.torch
@pytest.mark.parametrize("line", [BASES[0], BASES[1], BASES[2], BASES[7]])
def test_a_script_lays_the_operands_out_alike(line):
    problem = placed(line, random.Random(1), share=0.7)
    names = {"__name__": "script"}
    exec(write_script(BoundBackend.choose("torch:math", "cpu", None), problem, Options(), None), names)
    kernel, seen = names["kernel"], {}
    names["kernel"] = lambda **given: seen.update(given) or kernel(**given)
    assert names["main"](np.load(names["io"].BytesIO(names["base64"].b64decode(names["DATA"])))) == 0
    for spec in problem.inputs:
        assert (seen[spec.name].stride(), seen[spec.name].storage_offset()) == (spec.strides, 4096 + spec.offset)


@pytest.mark.torch
@pytest.mark.parametrize("line", [BASES[0], BASES[9]])
def test_the_fused_kernels_fill_and_search_them(line, fused_check, fused_engine):
    problem = placed(line, random.Random(1), share=0.7)
    assert fused_check(on_any_arrays(problem, fused_engine.device), str(problem))


@pytest.mark.slow
def test_shrink_keeps_the_view_that_matters_and_its_script_shows_the_fault(cli, tmp_path):
    (tmp_path / "k.py").write_text(
        "import numpy as np\n"
        "def rms(x, weight, eps, out):\n"
        "    weight = np.lib.stride_tricks.as_strided(weight, weight.shape, (4,))\n"
        "    out[...] = x / np.sqrt(np.mean(x * x, 1, keepdims=True) + eps) * weight\n"
    )
    line = "rms_norm:rows=3,cols=9,view_x=step,view_weight=step,pad_out=3,view_out=transposed"
    found = json.loads(cli("shrink", line, "--backend", "k.py:rms", "--arrays", "numpy", "--json").stdout)
    assert (found["problem"], found["script_shows_it"]) == ("rms_norm:rows=1,cols=2,dtype=f32,view_weight=step", True)


def test_the_error_for_an_unknown_key_names_the_nearest_and_each_family_once():
    with pytest.raises(InputError) as raised:
        parse_problem(f"{ATTENTION},ofset_mask=1")
    suggestion, _, known = str(raised.value).partition("Known: ")
    assert suggestion.endswith("did you mean 'offset_mask'? ")
    assert re.findall(r"\b(?:pad|offset|view)_\w+", known) == ["pad_X", "offset_X", "view_X"]
    assert "(X is one of q, k, v, grad, mask, out, dq, dk, dv)" in known
    assert "layout_k, layout_v" in known  # Only some operands have such a key.
