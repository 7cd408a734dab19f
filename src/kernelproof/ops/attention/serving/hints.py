"""How serving attention is searched."""

from kernelproof.numerics.formats import FORMATS
from kernelproof.ops.attention import hints as plain
from kernelproof.ops.attention.problem import SERVING_KEYS
from kernelproof.ops.attention.serving.calls import choose_codes
from kernelproof.ops.attention.serving.problem import FIXED_KEYS, INDEX_OPERANDS, SCALE_OPERANDS, SCHEMA, Serving
from kernelproof.ops.domains import NEVER, Count, Effort, Hint, Hints, Listed

_PAGES = {"one": ("1",), "small": ("8", "16", "16", "32"), "large": ("64", "128", "256"), "ragged": ("3", "24", "100")}
_CAPS = {"usual": ("30", "50"), "small": ("0.5", "2", "5")}
_SEQUENCE_COST = 1 << 22  # In multiply-adds, for a kernel that takes one sequence at a time.
_WEIGHT = 0.05  # Without a kernel for these keys, torch spends twenty times as long in Python as on another check.


def hints() -> Hints:
    keys = {name: hint for name, hint in plain.hints().keys.items() if name in SCHEMA.keys and name not in SERVING_KEYS}
    keys |= {
        "batch": Hint(Count(12), share=0.85),
        "kv_heads": Hint(Count(4), share=0.5, divides=("heads",)),
        "len": Hint(Count(100)),
        "kv_len": Hint(Count(700), share=0.75),
        "causal": Hint(Listed.of("1", "end"), share=0.6),
        "masked_rows": Hint(is_unspoken=True),
        "window": Hint(Count(300, may_be_long=False), share=0.35),
        "softcap": Hint(Listed(_CAPS), share=0.25),
        "sinks": Hint(share=0.25),
        "lse": Hint(share=0.3, is_unspoken=True),
        "varlen": Hint(share=0.45),
        "page": Hint(Listed(_PAGES), share=0.45),
        "kv_dtype": Hint(Listed.of(*(name for name, fmt in FORMATS.items() if fmt.kind == "f8")), share=0.25),
        "layout": Hint(keys["layout"].domain, share=0.15),
    }
    # Libraries take these small operands only as they come, but for the stride of a row of the block table.
    unplaced = [name for name, key in SCHEMA.keys.items() if key.operand in (*INDEX_OPERANDS, *SCALE_OPERANDS)]
    keys |= dict.fromkeys([*FIXED_KEYS, *unplaced], NEVER)
    return Hints(keys | {"pad_block_table": Hint(needs={"page": None})}, _effort, _WEIGHT)


def _effort(problem: Serving) -> Effort:
    codes, features = choose_codes(problem, full=False), problem.dim + problem.v_dim
    products = problem.batch * (problem.heads * problem.len * problem.kv_len * (features + 64) + _SEQUENCE_COST)
    rows = codes.heads * problem.len * min(problem.batch, codes.sequences * len(problem.lengths))
    keys = codes.sequences * codes.kv_heads * problem.kv_len
    return Effort(2 * products, 8 * (keys + rows) * features + rows * problem.keys_seen)
