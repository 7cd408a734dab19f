"""Read a row of PyTorch's TunableOp files: an operation, its BLAS arguments and, once tuned, the fastest solution.

    GemmTunableOp_BFloat16_TN,tn_96_64_128_ld_128_128_96,Gemm_Hipblaslt_7,0.01

The arguments are those of the column-major call that torch makes, in which its two operands have changed places.
"""

import re

from kernelproof.errors import InputError
from kernelproof.plan.bench_calls import BenchCall, require_room
from kernelproof.plan.logs.bench_records import read_pairs
from kernelproof.plan.refusals import JOIN_IT
from kernelproof.plan.solutions import Solution

OPERATION = re.compile(r"\b([a-z]++)(?<=TunableOp)_", re.IGNORECASE)
_ROW = re.compile(r"([\w:<>]+)_([ntc]{2})[\"' ]*[,;\t(][\"' ]*([ntc]{2})_(\w+)[\"' ]*(?:[,;\t][\"' ]*([\w.+-]*))?")
_ARGUMENTS = re.compile(
    r"""(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)
    (?:_b_(?P<batch_count>\d+))?
    (?:_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldc>\d+))?  # Early versions have none.
    (?:_rw_(?P<rowwise>[01]))?
    (?:_bias_(?P<bias>[a-z0-9]+))?
    (?:_(?!ld|b_)(?P<unknown>\w+))?""",
    re.VERBOSE,
)
_TYPE_NAME = re.compile(r"float4_e2m1fn_x2|float8_[^_]+|[^_]+")
_TYPES = {
    **{"float": "f32_r", "tf32": "f32_r", "double": "f64_r", "half": "f16_r", "bfloat16": "bf16_r"},
    **{"float8_e4m3fn": "f8e4m3", "float8_e5m2": "f8e5m2"},
    **{"float8_e4m3fnuz": "f8e4m3fnuz", "float8_e5m2fnuz": "f8e5m2fnuz"},
    **{"c10::complex<float>": "f32_c", "c10::complex<double>": "f64_c"},
}
_COMPUTE_TYPES = {"tf32": "xf32_r", "double": "f64_r"}
_OPERATIONS = ("gemm", "gemmandbias", "gemmstridedbatched", "scaledgemm")
_FROM_BLAS_LOG = ("alpha", "beta", "activation", "stride_a", "stride_b", "stride_c", "stride_d")
_SOLUTION = re.compile(r"gemm_([a-z]+)_(?:[nt]_?[nt]_)?([\w-]+)")


def read_row(line: str) -> BenchCall | None:
    line = line.lower()
    if not (start := OPERATION.search(line)):
        return None
    row = _ROW.match(line, start.end())
    if not row or not (arguments := _ARGUMENTS.fullmatch(row[4])):
        raise InputError(
            "expected an operation and its arguments, as in GemmTunableOp_Half_TN,tn_96_64_128_ld_128_128_96; "
            f"complete the row, or {JOIN_IT}"
        )
    operation, transposes = start[1].removesuffix("tunableop"), row[3]
    if row[2] != transposes:
        raise InputError(f"the operation's transposes are {row[2]} and its arguments' {transposes}; make them agree")
    fields = {key: value for key, value in arguments.groupdict().items() if value}
    if (operation == "gemmstridedbatched") != ("batch_count" in fields):
        raise InputError(
            "a batched operation must have a batch count, as in _B_8, and other operations must not; "
            f"correct the row, or {JOIN_IT}"
        )
    rowwise, bias = fields.pop("rowwise", "0"), fields.pop("bias", "none")
    fields |= {"transa": transposes[0], "transb": transposes[1], "c_equal_d": "1"}
    require_room(fields)
    fields |= _types(row[1], is_scaled=operation == "scaledgemm")
    if operation not in _OPERATIONS:
        fields["operation"] = operation
    if operation == "scaledgemm":
        fields["scalea"] = fields["scaleb"] = "2" if rowwise == "1" else "1"
    if operation == "gemmandbias":
        fields |= {"bias_vector": "1", "bias_type": fields["d_type"]}
    elif bias != "none":
        fields |= {"bias_vector": "1", "bias_type": _TYPES.get(bias, bias)}
    if "{" in line[row.end() :]:  # PYTORCH_TUNABLEOP_BLAS_LOG=1 adds what the signature leaves out.
        fields |= {key: value for key, value in read_pairs(line[row.end() :]).items() if key in _FROM_BLAS_LOG}
    return BenchCall("hipblaslt", fields, solution=_solution(row[5] or ""))


def _types(signature: str, *, is_scaled: bool) -> dict[str, str]:
    names = _TYPE_NAME.findall(signature)
    if len(names) != (3 if is_scaled else 1):
        raise InputError(
            f"{signature[:80]}: a scaled GEMM must name three types, and any other GEMM exactly one; correct the row"
        )
    # The signature has torch's operands in torch's order, so the first is the library's B.
    b, a, out = (_TYPES.get(name, name) for name in (names if is_scaled else names * 3))
    compute = _COMPUTE_TYPES.get(names[0], "f32_r")
    return {"a_type": a, "b_type": b, "c_type": out, "d_type": out, "compute_type": compute}


def _solution(name: str) -> Solution | None:
    if name in ("", "default", "blas_params", "-"):  # torch's own choice, or a row that is not tuned yet.
        return None
    named = _SOLUTION.fullmatch(name)
    return Solution(named[1], named[2]) if named else Solution("tunableop", name)
