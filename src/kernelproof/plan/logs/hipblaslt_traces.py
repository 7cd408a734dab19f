"""Read the line that hipBLASLt prints for each matmul under `HIPBLASLT_LOG_MASK=2`.

It holds the descriptors of the four matrices and of the operation, each as `NAME=[KEY=VALUE ...]`.
"""

import re
from collections.abc import Mapping

from kernelproof.errors import InputError
from kernelproof.plan.bench_calls import BenchCall, require_room
from kernelproof.plan.refusals import JOIN_IT

# The API's own log has a line for the same call, with addresses in place of the descriptors.
TRACE = re.compile(r"\[rocblaslt_matmul\]\s+A=\S+\s+Adesc=\[", re.IGNORECASE)
_PAIR = re.compile(r"\b(\w++)=(?:\[([^\[\]]*+)\]|([^\s\[]\S*+))")
_TYPES = {
    **{"r_16f": "f16_r", "r_16bf": "bf16_r", "r_32f": "f32_r", "r_64f": "f64_r", "r_8i": "i8_r", "r_32i": "i32_r"},
    **{"r_8f_e4m3": "f8e4m3", "r_8f_e5m2": "f8e5m2", "r_8f_e4m3_fnuz": "f8e4m3fnuz", "r_8f_e5m2_fnuz": "f8e5m2fnuz"},
    **{"r_6f_e2m3": "f6e2m3", "r_6f_e3m2": "f6e3m2", "r_4f_e2m1": "f4e2m1"},
}
_COMPUTE_TYPES = {
    **{"16f": "f16_r", "32f": "f32_r", "64f": "f64_r", "32i": "i32_r"},
    **{"32xf": "xf32_r", "32f_16f": "f32_f16_r", "32f_16bf": "f32_bf16_r"},
}
_EPILOGUE_WORDS = {
    "default": {},
    "ext": {},
    "bias": {"bias_vector": "1"},
    "aux": {"use_e": "1"},
    **{name: {"activation_type": name} for name in ("relu", "gelu", "swish")},
    **{f"d{name}": {"activation_type": name, "gradient": "1", "use_e": "1"} for name in ("relu", "gelu")},
    **{f"bgrad{x}": {"bias_vector": "1", "gradient": "1", "bias_source": x or "d"} for x in ("", "a", "b")},
}
_REQUIRED = {
    **{f"{letter}desc": ("type", "rows", "cols", "ld") for letter in "abcd"},
    "computedesc": ("computetype", "scaletype", "transa", "transb", "epilogue"),
}
_OTHER_KEYS = """
    a b c d alpha alphavector beta workspace workspacesizeinbytes stream batch_count batch_stride batch_mode biaspointer
    biastype epilogueauxpointer epilogueauxld epilogueauxdatatype
"""
_KNOWN = {*_OTHER_KEYS.split(), *_REQUIRED, *(key for keys in _REQUIRED.values() for key in keys)}
_USE_THE_BENCH_LOG = "record the calls with HIPBLASLT_LOG_MASK=32"


def read_trace(line: str) -> BenchCall | None:
    if not (start := TRACE.search(line)):
        return None
    call = _pairs(line[start.start() :].lower())
    descriptors = {name: _pairs(call.get(name, "")) for name in _REQUIRED}
    missing = [f"{key} in {name}" for name, keys in _REQUIRED.items() for key in keys if key not in descriptors[name]]
    if "alphavector" not in call:
        missing += {"alpha"} - call.keys()
    missing += sorted({"c", "d", "beta"} - call.keys())
    if missing:
        raise InputError(f"this trace line has no {missing[0]}; complete it, remove it, or {JOIN_IT}")
    operation = descriptors["computedesc"]
    matrices = {letter: descriptors[f"{letter}desc"] for letter in "abcd"}
    fields = _geometry(matrices, operation) | _arithmetic(matrices, operation) | _epilogue(operation)
    for pairs in (call, *descriptors.values()):  # A key that we do not know may change anything.
        fields |= {key: value for key, value in pairs.items() if key not in _KNOWN}
    if operation["scaletype"] == "r_32f":
        fields |= {"beta": call["beta"], "c_equal_d": str(int(call["c"] == call["d"]))}
        fields |= {"scalealpha_vector": "1"} if "alphavector" in call else {"alpha": call["alpha"]}
    return BenchCall("hipblaslt", fields, trouble=_trouble(fields, matrices, operation))


def _pairs(text: str) -> dict[str, str]:
    return {key: bracketed or plain for key, bracketed, plain in _PAIR.findall(text)}


def _geometry(matrices: Mapping[str, Mapping[str, str]], operation: Mapping[str, str]) -> dict[str, str]:
    """The library takes m, n and the number of batches from D, and k from A."""
    fields = {key: operation[key].removeprefix("op_") for key in ("transa", "transb")}
    fields |= {"m": matrices["d"]["rows"], "n": matrices["d"]["cols"]}
    fields["k"] = matrices["a"]["cols" if fields["transa"] == "n" else "rows"]
    fields["batch_count"] = matrices["d"].get("batch_count", "1")
    for letter, matrix in matrices.items():
        fields[f"ld{letter}"] = matrix["ld"]
        if "batch_stride" in matrix:
            fields[f"stride_{letter}"] = matrix["batch_stride"]
        if matrix.get("batch_mode", "0") != "0":
            fields["batch_mode"] = matrix["batch_mode"]
    return fields


def _arithmetic(matrices: Mapping[str, Mapping[str, str]], operation: Mapping[str, str]) -> dict[str, str]:
    fields = {f"{letter}_type": _TYPES.get(matrix["type"], matrix["type"]) for letter, matrix in matrices.items()}
    compute = operation["computetype"].removeprefix("compute_").removesuffix("_pedantic")
    return fields | {"compute_type": _COMPUTE_TYPES.get(compute, compute)}


def _epilogue(operation: Mapping[str, str]) -> dict[str, str]:
    name = operation["epilogue"].removeprefix("rocblaslt_").removeprefix("epilogue_")
    if name in ("dgelu_bgrada", "dgelu_bgradb"):  # Some versions misname these two, which have no activation.
        name = name.removeprefix("dgelu_")
    fields: dict[str, str] = {}
    for word in name.split("_"):
        if word not in _EPILOGUE_WORDS:  # So is clamp, whose bounds are not in the line.
            return {"epilogue": name}
        fields |= _EPILOGUE_WORDS[word]
    for theirs, ours in (("biastype", "bias_type"), ("epilogueauxdatatype", "aux_type"), ("epilogueauxld", "lde")):
        if theirs in operation:
            fields[ours] = _TYPES.get(operation[theirs], operation[theirs])
    return fields


def _trouble(fields: Mapping[str, str], matrices: Mapping[str, Mapping[str, str]], operation: Mapping[str, str]) -> str:
    """Why the line does not say enough to repeat the call, if it does not."""
    m, n, k = (fields[key] for key in "mnk")
    shapes = {"a": (m, k) if fields["transa"] == "n" else (k, m), "b": (k, n) if fields["transb"] == "n" else (n, k)}
    for letter, matrix in matrices.items():
        given = (matrix["rows"], matrix["cols"], matrix.get("batch_count", "1"))
        if given != (*shapes.get(letter, (m, n)), fields["batch_count"]):
            return f"the sizes of {letter.upper()} in this trace line do not fit the others; {_USE_THE_BENCH_LOG}"
    require_room(fields)
    if operation["scaletype"] != "r_32f":  # The library prints their first four bytes as a float.
        return f"a trace garbles alpha and beta unless they are f32; {_USE_THE_BENCH_LOG}"
    if any(fields[f"{letter}_type"].startswith(("f8", "f6e", "f4")) for letter in "abd"):
        return f"a trace does not say which scales an FP8, FP6 or FP4 matrix has; {_USE_THE_BENCH_LOG}"
    return ""
