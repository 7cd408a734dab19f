"""The built-in grouped matmuls. F20 and F15: empty groups first, last and between others, and a wrong group's scale."""

from kernelproof.ops.domains import WHOLE_TILES
from kernelproof.ops.suite_parts import Family, Suite, each_of, every

_TYPES = ("dtype=bf16", "dtype=f32")
_FP8 = "dtype=f8e4m3,layout=nt"
_SCALES = ("scale=tensor", "scale=row", "scale=row,fast_acc=1", "scale=1x128,scale_b=128x128")
_OTHER_FP8 = every(("dtype=f8e4m3fnuz", "dtype=f8e5m2,dtype_b=f8e4m3"), ["layout=nt,scale=row"])
_GROUPS = "groups=ragged|empty first|empty last|empty between"
_ALIGNED_GROUPS = "groups=32+64+16|0+48+0+0+272+16+0"  # Along K, libraries take no others.
_ALONG_M, _ALONG_K = each_of("n,k", WHOLE_TILES), each_of("m,n", WHOLE_TILES)
_K_CLAIMS = every(["group_axis=k"], [*every(_TYPES, ["layout=tn"]), *every([_FP8], _SCALES[:2])])

_EDGES = [
    Family("along M", every(_TYPES, ("layout=nn", "layout=nt")), 4, _GROUPS, _ALONG_M),
    Family("scaled, along M", every([_FP8], _SCALES), 4, _GROUPS, "n=48|144,k=80|272"),
    Family("other FP8", _OTHER_FP8, 1, _GROUPS, _ALONG_M),
    Family("a long K", [f"{_FP8},scale=row,n=32,k=4112,groups=1+0+18"]),
    Family("along K", _K_CLAIMS, 2, _ALIGNED_GROUPS, _ALONG_K),
    Family("ragged, along K", _K_CLAIMS[:2], 1, _GROUPS, _ALONG_K),
]
# F4: the groups after the first lie beyond 2^31 elements of A.
_HUGE = [Family("a large group", [f"{_FP8},scale=row,k=4096,groups=524355+0+48"], beside="n=32|48")]

SUITES = {
    "smoke": Suite(listed=["n=32,k=64,dtype=bf16,groups=5+0+19,layout=nt"]),
    "edges": Suite(_EDGES),
    "huge": Suite(_HUGE),
}
