"""How matmuls are searched."""

from kernelproof.numerics.formats import FORMATS
from kernelproof.ops.domains import ELEMENTS_BETWEEN, NEVER, WHOLE_TILES, Count, Effort, Hint, Hints, Listed
from kernelproof.ops.matmul.free_axes import CODES
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.ops.matmul.strides import MEMORY_KEYS, VIEWS

_MORE = Listed({kind: tuple(f"+{text}" for text in texts) for kind, texts in ELEMENTS_BETWEEN.values.items()})
_DTYPES = Listed.of(*(name for name in FORMATS if name != "i32"))
_LAYOUTS = Listed.of("nt", "tn", "tt", "nnt", "ntt", "tnt", "ttt", "nttn", "tnnt")


def hints() -> Hints:
    keys = {
        "m": Hint(Count(600)),
        "n": Hint(Count(600)),
        "k": Hint(Count(1500)),
        "batch": Hint(Count(6), share=0.25),
        "dtype": Hint(_DTYPES, share=0.9),
        "dtype_b": Hint(Listed.of(*(name for name, fmt in FORMATS.items() if not fmt.is_integer))),
        "out": Hint(share=0.3),
        "layout": Hint(_LAYOUTS, share=0.75),
        "alpha": Hint(share=0.2),
        "beta": Hint(share=0.2),
        "scale": Hint(share=0.15),
        "bias": Hint(share=0.15),
        "groups": NEVER,
        "group_axis": NEVER,
        "swizzle": Hint(needs={"scale": "mx"}, is_unspoken=True),
        "pack": Hint(needs={"layout": "nt", "dtype": "f4e2m1"}, is_unspoken=True),
        "sparse": Hint(needs={"k": WHOLE_TILES}),
        "scale_c": Hint(needs={"beta": None}),
        "bias_axis": Hint(needs={"bias": None}, is_unspoken=True),
        "clamp": Hint(needs={"act": "clamp"}),
        "backward": Hint(needs={"act": None, "aux": None}, is_unspoken=True),
        "dbias": Hint(needs={"bias": None}, is_unspoken=True),
        "saturate": Hint(is_unspoken=True),
        "acc": Hint(is_unspoken=True),
        "subnormals": Hint(share=0.15),  # It lets a backend use instructions that it must otherwise avoid.
        "tf32": Hint(needs={"dtype": "f32"}),
    }
    for letter, names in MEMORY_KEYS.items():
        needs: dict[str, str | None] = {"c": "separate"} if letter == "c" else {}
        keys[names.ld] = Hint(_MORE, needs=needs)
        keys[names.stride] = Hint(_MORE, needs={**needs, "batch": None})
        keys[names.offset] = Hint(needs=needs)
        keys[names.view] = Hint(Listed.of(*VIEWS), needs=needs)
    return Hints(keys, _effort)


def _effort(problem: Matmul) -> Effort:
    m, n, k, batch = problem.m, problem.n, problem.k, problem.batch
    return Effort(batch * m * n * k, 3 * k * (min(batch * m, CODES) + min(batch * n, CODES)))
