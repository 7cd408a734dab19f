"""The result columns that are known to be safe, each with the form of its values."""

_WHOLE = rb"-?\d++"
_NUMBER = rb"[-+]?(?:\d++\.?+\d*+(?:e[-+]?\d++)?|nan|inf)"
VERDICT = rb"PASS(?:ED)?|FAIL(?:ED|ED_CONV)?|NO_CHECK|INVALID|DID_NOT_SATISFY_ASSERTS|WRONG_HARDWARE"
SIZES = rb'"\(\d+(?:, ?\d+)*\)"'

# No measurement has one of these forms, so a row that has them in the right places is not shifted.
_WORDS = {
    "transa transb": rb"[NTCntc]",
    "a_type b_type c_type d_type compute_type bias_type aux_type scale_type": rb"[a-z]\w*_[rc]|non-supported type",
    "function operation solution bias-type activation_type activation-type": rb"[A-Za-z][\w.+-]*+",
    "problem-progress solution-progress": rb"\d+/\d+",
    "problem-sizes": SIZES,
    "validation": VERDICT,
}
_NUMBERS = {
    "run m n k batch_count batch_mode grouped_gemm lda ldb ldc ldd lde": _WHOLE,
    "stride_a stride_b stride_c stride_d stride_e factor-dim solution_index splitk": _WHOLE,
    "scalea scaleb scalec scaled amaxd swizzle_a swizzle_b bias_vector flush use_gpu_timer": _WHOLE,
    "alpha beta": rb"%s|\(%s: ?%s\)" % (_NUMBER, _NUMBER, _NUMBER),
    "norm_error atol rtol": _NUMBER + rb"|failed",
}
FORMS = {name.encode(): form for names, form in (_WORDS | _NUMBERS).items() for name in names.split()}
ANCHORS = frozenset(name.encode() for names in _WORDS for name in names.split())
