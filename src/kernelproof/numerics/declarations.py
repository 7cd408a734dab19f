"""What a whole run, or a rule, can declare of its kernels: cheaper arithmetic, or that they know only one stream."""

from collections.abc import Iterable

from kernelproof.errors import unknown

DECLARATIONS = {  # What a kernel does that needs each. The one that allows least comes first.
    "rounding": "results are truncated, not rounded",
    "infinities": "infinite results are not saturated",
    "fast_acc": "the accumulator is narrow",
    "partials": "intermediate results are rounded",
    "logits": "logits are rounded",
    "tf32": "inputs are cut to TF32",
    "subnormals": "subnormals are flushed",
    "stream": "it works on the default stream",
}


def parse_declarations(names: Iterable[str]) -> str:
    """Check the names of declarations, and join them with blanks."""
    words = [word for name in names for word in name.lower().replace(",", " ").split()]
    for word in words:
        if word not in DECLARATIONS:
            raise unknown("declaration", word, DECLARATIONS)
    return " ".join(dict.fromkeys(words))
