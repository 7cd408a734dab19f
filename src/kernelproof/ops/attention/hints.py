"""How attention is searched."""

from kernelproof.ops.attention.problem import SERVING_KEYS, Attention
from kernelproof.ops.domains import NEVER, ONE, Count, Effort, Hint, Hints, Listed

_LAYOUTS = Listed.of("bhld", "blhd", "lbhd", "hbld", "bhdl", "bldh")


def hints() -> Hints:
    keys = {
        "batch": Hint(Count(5), share=0.5),
        "heads": Hint(Count(12), share=0.8),
        "kv_heads": Hint(Count(4), share=0.25, divides=("heads",)),
        "len": Hint(Count(400)),
        "kv_len": Hint(Count(700), share=0.55),
        "dim": Hint(Count(300, may_be_long=False)),
        "v_dim": Hint(Count(300, may_be_long=False), share=0.15),
        "dtype": Hint(share=0.9),
        "causal": Hint(Listed.of("1", "end"), share=0.3),
        "mask": Hint(share=0.3),
        "mask_axes": Hint(share=0.15, needs={"mask": None}),
        "masked_rows": Hint(needs={"mask": None}, is_unspoken=True),
        "scale": Hint(share=0.15),
        "broadcast": Hint(needs={"kv_heads": ONE}),
        "backward": Hint(Listed({"all": ("1",), "some": ("q", "k", "v", "k+v")}), share=0.45),
        "layout": Hint(_LAYOUTS, share=0.3),
        "layout_grad": Hint(_LAYOUTS, needs={"backward": None}),
        "tf32": Hint(needs={"dtype": "f32"}),
    }
    return Hints(keys | dict.fromkeys(SERVING_KEYS, NEVER), _effort)


def _effort(problem: Attention) -> Effort:
    heads, features, ways = problem.batch * problem.heads, problem.dim + problem.v_dim, 3 if problem.backward else 1
    longest = problem.kv_len if problem.causal == "0" else max(problem.kv_len, problem.len)
    # A softmax costs about as much for each logit as so many more features would.
    products = heads * problem.len * problem.kv_len * (features + 64)
    return Effort(2 * ways * products, 8 * ways * min(heads, 8) * longest * (features + 64) + 256 * problem.dim)
