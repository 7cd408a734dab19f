"""Random problems that combine every key. The tests draw from here too.

python benchmarks/random_problems.py attention conv --count 1000 > problems.txt
"""

import argparse
import contextlib
import math
import random

from kernelproof import InputError
from kernelproof.ops import make_problem

TYPES = [
    {"dtype": "f64"},
    {"dtype": "f32"},
    {"dtype": "f32", "tf32": 1},
    {"dtype": "f16"},
    {"dtype": "bf16"},
    {"dtype": "f16", "out": "f32"},
    {"dtype": "bf16", "out": "f32"},
    {"dtype": "i8"},
    {"dtype": "i8", "out": "i8"},
    {"dtype": "i8", "out": "f32"},
    {"dtype": "f32", "out": "bf16"},
    {"dtype": "f16", "acc": "f16"},
    {"dtype": "f16", "partials": "f16"},
    {"dtype": "bf16", "partials": "bf16"},
    {"dtype": "bf16", "subnormals": "flush"},
]
VIEWS = ["step", "batch_middle", "batch_inner", "flip_batch", "flip_rows", "flip_cols"]
BROADCASTS = ["broadcast_batch", "broadcast_rows", "broadcast_cols"]


def size(rng, largest):
    """Half of them at or beside a power of two or a multiple of 8, where kernels change course."""
    value = round(math.exp(rng.uniform(0, math.log(largest))))
    match rng.randrange(40):
        case 0:
            return 0
        case kind if kind < 10:
            value = 2 ** round(math.log2(value)) + rng.choice([-1, 0, 1])
        case kind if kind < 20:
            value = -(-value // 8) * 8
    return min(max(value, 1), largest)


def random_problem(seed, *, largest=1025, longest=32769, most_terms=2**31):
    rng = random.Random(seed)
    while True:
        m, n, k = size(rng, largest), size(rng, largest), size(rng, longest)
        batch = rng.choice([1, 1, 1, 1, 2, 3, 17])
        if batch * m * n * k <= most_terms:
            break
    fields = {"m": m, "n": n, "k": k, "batch": batch, "layout": "".join(rng.choices("nt", k=4)), **rng.choice(TYPES)}
    whole = fields["dtype"] == "i8" and "out" not in fields
    scalars = [-1, 2, 3, 0] if whole else [-1, 2, 0.5, 0.7, -1.3, 0, 1e-2, 37.5]
    if rng.random() < 0.3:
        fields["alpha"] = rng.choice(scalars)
    if rng.random() < 0.35:
        fields |= {"beta": rng.choice([1, *scalars]), "c": rng.choice(["separate", "separate", "inplace"])}
    for letter in "abcd" if fields.get("c") == "separate" else "abd":
        if rng.random() < 0.25:
            fields[f"ld{letter}"] = f"+{rng.choice([1, 3, 8, 64])}"
        if rng.random() < 0.15:
            fields[f"offset_{letter}"] = rng.choice([1, 2, 8, 33])
        if rng.random() < 0.25:
            views = set(rng.choices(VIEWS + BROADCASTS * (letter != "d"), k=rng.choice([1, 1, 2])))
            fields[f"view_{letter}"] = "+".join(views - {"batch_inner"} if "batch_middle" in views else views)
    return make_problem("matmul", fields)


WIDE = ["f32", "f32", "f16", "bf16", "bf16", "f64"]
FP8 = ["f8e4m3", "f8e4m3", "f8e5m2", "f8e4m3fnuz", "f8e5m2fnuz"]


def some(rng, share, **choices):
    return {key: rng.choice(values) for key, values in choices.items() if rng.random() < share}


def narrow_matmul(rng, scale):
    dtype = rng.choice([*FP8, *FP8, "f6e2m3", "f6e3m2", "f4e2m1", "bf16", "f16", "f32", "i8"])
    fields = {key: size(rng, most * scale) for key, most in (("m", 300), ("n", 300), ("k", 9000))}
    fields |= {"dtype": dtype, "out": rng.choice(["f32", "bf16", "f16", "bf16", *FP8[1:]]), "layout": "nt"}
    fields |= some(rng, 0.6, scale=["tensor", "row", "1x128", "128x128", "mx", "nvfp4"])
    fields |= some(rng, 0.3, act=["relu", "clamp", "gelu", "gelu_tanh", "swish"], bias=["f32", "bf16", "f16"])
    fields |= some(rng, 0.2, dtype_b=[*FP8, "f4e2m1", "f16"], aux=["f32", "bf16"], beta=[1, -1.3], alpha=[2, 0.7])
    fields |= some(rng, 0.15, scale_b=["none", "row", "1x128"], layout=["nn", "tt", "tnt"], batch=[2, 5], pack=[1])
    fields |= some(rng, 0.15, amax=[1], scale_d=[1], scale_c=[1], bias_axis=["m"], dbias=["a", "b", "d"], backward=[1])
    return fields | some(rng, 0.1, swizzle=["128x4", "8x4", "32x8"], alpha_vector=[1], fast_acc=[1], saturate=[0, 1])


def grouped_matmul(rng, scale):
    groups = "+".join(str(rng.choice([0, 8, 16, size(rng, 200 * scale)])) for _ in range(rng.randint(1, 12)))
    axis = rng.choice("mk")
    fields = {"mk"[axis == "m"]: 8 * size(rng, 32 * scale), "n": 8 * size(rng, 32 * scale), "dtype": rng.choice(WIDE)}
    return fields | {"groups": groups, "group_axis": axis, "layout": rng.choice(["nn", "nt", "tn", "tt"])}


def attention(rng, scale):
    kv_heads = rng.choice([1, 1, 2, 5])
    fields = {"batch": rng.choice([1, 1, 2, 5]), "kv_heads": kv_heads, "heads": kv_heads * rng.choice([1, 1, 2, 7])}
    fields |= {"len": size(rng, 400 * scale), "dim": rng.choice([8, 16, 32, 64, 64, 128, size(rng, 200)])}
    fields |= {"dtype": rng.choice(WIDE)} | some(
        rng, 0.5, kv_len=[size(rng, 1000 * scale)], backward=[1, 1, 1, "q", "k+v"]
    )
    fields |= some(rng, 0.3, causal=[1, 1, "end"], mask=["bool", "add"], layout=["blhd", "blhd", "lbhd"])
    fields |= some(rng, 0.15, scale=[1, 0.01, 0.3], v_dim=[32, 72], mask_axes=["bk", "hqk", "bhqk"], pad=[8, 3])
    return fields | some(rng, 0.08, broadcast=[1], masked_rows=[1], layout_grad=["bhdl", "blhd"], offset=[8])


def image(rng, scale):
    rank = rng.choice([1, 2, 2, 2, 3])
    return rank, "x".join(str(size(rng, [0, 600, 40, 12][rank] * scale)) for _ in range(rank))


def conv(rng, scale):
    (rank, sizes), groups = image(rng, scale), rng.choice([1, 1, 1, 2, 11])

    def each(*choices):
        return ["x".join(str(rng.choice(choices)) for _ in range(rank)), rng.choice(choices)]

    fields = {"n": rng.choice([0, *[1, 2, 3, 9] * 6]), "size": sizes, "groups": groups, "dtype": rng.choice(WIDE)}
    fields |= {key: groups * size(rng, 96 * scale // groups) for key in "ck"} | {
        "filter": rng.choice(each(1, 2, 3, 3, 5))
    }
    fields |= some(rng, 0.5, stride=each(1, 2, 3), padding=each(0, 1, 2), backward=[1, "x", "w"], layout=["nhwc"])
    fields |= some(rng, 0.2, dilation=each(1, 2, 3), transposed=[1], bias=[1])
    return fields | some(rng, 0.08, output_padding=[1], layout_out=["nhwc", "nchw"], pad=[3], offset=[1])


def norm(rng, op, scale):
    if op in ("layer_norm", "rms_norm"):
        fields = {"rows": size(rng, 500 * scale), "cols": size(rng, 9000 * scale)} | some(rng, 0.1, layout=["t"])
    else:
        groups = size(rng, 40)
        fields = {"n": size(rng, 9), "c": groups * size(rng, 8), "size": image(rng, scale)[1]}
        fields |= some(rng, 0.5, layout=["nhwc"]) | some(rng, 0.1, layout_grad=["nchw", "nhwc"])
        fields |= {"groups": groups} if op == "group_norm" else some(rng, 0.3, training=[0], running=[1])
    fields |= {"dtype": rng.choice(WIDE)} | some(rng, 0.5, backward=[1, 1, "x"])
    return fields | some(rng, 0.12, weight=[0], params=["f32"], eps=[1e-3, 1e-6], pad=[1, 8], offset=[1])


KINDS = (
    "matmul",
    "narrow_matmul",
    "grouped_matmul",
    "attention",
    "conv",
    "layer_norm",
    "rms_norm",
    "group_norm",
    "batch_norm",
)


def random_of(kind, seed, scale=1):
    """`scale` makes the sizes larger."""
    if kind == "matmul":
        return random_problem(seed, **({"most_terms": 2**28} if scale == 1 else {"largest": 4097, "most_terms": 2**36}))
    rng = random.Random(f"{kind} {seed}")
    while True:
        fields = norm(rng, kind, scale) if kind.endswith("norm") else globals()[kind](rng, scale)
        with contextlib.suppress(InputError):  # Keys that do not go together.
            problem = make_problem("matmul" if kind.endswith("matmul") else kind, fields)
            if sum(each.size for each in (*problem.inputs, *problem.outputs)) < 2**21 * scale**3:
                return problem


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="+", choices=KINDS)
    parser.add_argument("--count", type=int, default=1000, help="distinct problems of each kind")
    parser.add_argument("--scale", type=int, default=1, help="4 suits a GPU")
    args = parser.parse_args()
    for kind in args.kinds:
        found, seed = {}, 0
        while len(found) < args.count:
            found[str(random_of(kind, seed := seed + 1, args.scale))] = None
        print("\n".join(found))


if __name__ == "__main__":
    main()
