"""Random matmul problems that combine every key. The tests draw from here too."""

import math
import random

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
