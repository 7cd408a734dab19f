"""hipSPARSELt's test `spmm`, in the words of hipBLASLt's `matmul`."""

from kernelproof.errors import InputError
from kernelproof.plan.bench_features import is_on

ORDERS = ("ordera", "orderb")
FIELDS = ("sparse_b", "alpha_vector_scaling", *ORDERS)


def sparse_side(given: dict[str, str]) -> str:
    """The operand that is pruned, or nothing for another function."""
    if given["function"] != "spmm":
        return ""
    return "b" if is_on(given, "sparse_b") else "a"


def as_matmul(given: dict[str, str]) -> dict[str, str]:
    """The fields of the dense call with the same arithmetic. What has no such twin keeps a name that is refused."""
    fields = given | {"function": "matmul", "bias_stride": "0"}  # Only the strided tests pass that stride on.
    if is_on(given, "alpha_vector_scaling"):  # The vector takes the place of alpha.
        fields |= {"scalealpha_vector": "1", "alpha": "1"}
    activation = given.get("activation_type")
    first, second = (float(given.get(f"activation_arg{number}", "0")) for number in (1, 2))
    if activation == "clippedrelu" and first == 0 < second:  # These are its threshold and its upper bound.
        fields["activation_type"] = "clamp"
    elif activation == "gelu" and first != 1:  # This multiplies the result.
        fields["activation_type"] = "scaled_gelu"
    return fields


def as_called(shape: dict[str, str], orders: dict[str, str]) -> dict[str, str]:
    """The shape of the column-major call that reads the same memory as the test's own.

    The test has no batch, whatever `batch_count` says. If a leading dimension fits only the transpose of A or B, it
    calls the library with that.
    """
    if int(shape.get("k", "0")) % 4:
        raise InputError(f"k={shape['k']} is no multiple of 4, as 2:4 sparsity needs")
    called = shape | {"batch_count": "1"}
    for letter, sizes in (("a", "mk"), ("b", "kn")):
        if shape.get(f"trans{letter}") not in ("n", "t"):
            continue
        is_transposed = (shape[f"trans{letter}"] == "t") != (orders.get(f"order{letter}") == "r")
        line, other = (int(shape.get(size, "0")) for size in (sizes[::-1] if is_transposed else sizes))
        if other <= int(shape.get(f"ld{letter}", line)) < line:
            is_transposed = not is_transposed
        called[f"trans{letter}"] = "t" if is_transposed else "n"
    return called
