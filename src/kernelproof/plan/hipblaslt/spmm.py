"""hipSPARSELt's test `spmm`, in the words of hipBLASLt's `matmul`."""

from kernelproof.errors import InputError
from kernelproof.plan.bench_features import is_on

FIELDS = ("sparse_b", "alpha_vector_scaling")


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


def shape_of_one(shape: dict[str, str]) -> dict[str, str]:
    """`spmm` has no batch, whatever `batch_count` says."""
    if int(shape.get("k", "0")) % 4:
        raise InputError(f"k={shape['k']} is no multiple of 4, as 2:4 sparsity needs")
    return shape | {"batch_count": "1"}
