"""What one command of BOO or `MIOpenDriver` means as problems. BOO takes MIOpen's flags, and reads a few otherwise."""

import contextlib
import enum
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from kernelproof.errors import InputError, about
from kernelproof.ops import make_problem
from kernelproof.ops.key_values import parse_count, parse_scalar
from kernelproof.ops.schema import format_id
from kernelproof.plan.case import Case
from kernelproof.plan.refusals import JOIN_IT, refuse_variable
from kernelproof.plan.solutions import Solution, tagged

Fields = dict[str, object]
_TYPES = {"": "f32", "fp16": "f16", "bfp16": "bf16", "fp16fp32": "f16", "bfp16fp32": "bf16"}
# Each is the long name, the short one and the default.
_CONV = """
    batchsize:n:100 in_channels:c:3 out_channels:k:32 in_h:H:32 in_w:W:32 in_d:!:32 fil_h:y:3 fil_w:x:3 fil_d:@:3
    pad_h:p:0 pad_w:q:0 pad_d:$:0 conv_stride_h:u:1 conv_stride_w:v:1 conv_stride_d:#:1 dilation_h:l:1 dilation_w:j:1
    dilation_d:^:1 trans_output_pad_h:Y:0 trans_output_pad_w:X:0 trans_output_pad_d:%:0 group_count:g:1 bias:b:0
    spatial_dim:_:2 mode:m:conv in_layout:I: fil_layout:f: out_layout:O: forw:F: pad_mode:z:default pad_val:r:0
    search:s: solution:S: printconv:P: dump_output:o: in_data:d: weights:e: in_bias:a: dout_data:D:
    verification_cache:C: gpualloc:G: math_type:M:1 tensor_vect:Z:0 vector_length:L:1 in_cast_type:U:-1
    out_cast_type:T:-1 wei_cast_type:R:-1
"""
_GEMM = (
    "a_h:m:256 a_w:k:256 b_w:n:256 transa:u:0 transb:v:0 forw:F:1 batch_count:b:1 alpha:A:1 beta:B:0 iscolumnmajor:C:0"
)
_LAYER_NORM = "input:X: eps:e:1e-5 mode:m:0 normalized_dim:o:3 forw:F:1"
_BATCH_NORM = """
    batchsize:n:32 in_channels:c:3 in_h:H:32 in_w:W:32 in_d:D:0 layout:L: mode:m: forw:F: back:b:0 run:r:0 save:s:0
    alpha:A:1 beta:B:0 printconv:P: inverse_variance:I:0 activ_mode:f:0 activ_alpha:x: activ_beta:y:
    ping_pong_buffers:Q:0
"""
_TIMING = "time:t: iter:i: verify:V: wall:w:"
# These are only checked at their defaults.
_LEFT_ALONE = """
    tensor_vect vector_length in_cast_type out_cast_type wei_cast_type inverse_variance activ_mode ping_pong_buffers
"""
# These change no problem, but each is a size's letter in the other case. They take no larger number than this.
_MOST = {"wall": 2, "verify": 1, "printconv": 1, "gpualloc": 1, "verification_cache": 0}
_PER_AXIS = {
    **{"size": "in", "filter": "fil", "stride": "conv_stride", "padding": "pad", "dilation": "dilation"},
    "output_padding": "trans_output_pad",
}
_BOO_GRADIENTS = {1: "0", 2: "x", 4: "w", 6: "x+w", 7: "bias", 8: "x+bias", 9: "w+bias", 10: "1"}


class Dialect(enum.Enum):
    BOO = enum.auto()
    MIOPEN = enum.auto()
    MIOPEN_LOG = enum.auto()  # The library's account of a call, which is not always what its driver would make of it.


class _Flags:
    """It collects what kernelproof cannot check, under the command's own names."""

    def __init__(self, words: Sequence[str], table: str, dialect: Dialect, precision: str) -> None:
        rows = [row.split(":") for row in f"{table} {_TIMING}".split()]
        self._names = {short: name for name, short, _ in rows} | {name: name for name, _, _ in rows}
        self._values = {name: default for name, _, default in rows}
        self.is_miopen = dialect is not Dialect.BOO
        self.is_logged = dialect is Dialect.MIOPEN_LOG
        self.precision = precision  # The end of the command's name, such as fp16.
        self.lacking: dict[str, str] = {}
        self._read(list(reversed(words)))
        for name, _, default in rows:
            if name in _LEFT_ALONE.split():
                self.require(name, self[name] == default)

    def _read(self, rest: list[str]) -> None:
        while rest:
            flag, equals, value = rest.pop().partition("=")
            if not flag.startswith("-") or not flag.strip("-"):
                refuse_variable(flag)
                raise InputError(f"{flag[:80]!r} follows no option; remove it, put its option before it, or {JOIN_IT}")
            if not equals and rest and (not rest[-1].startswith("-") or rest[-1][1:2].isdigit()):
                value = rest.pop()
            name = self._name(flag, value)
            if name not in ("time", "iter", "verify", "wall"):
                refuse_variable(value)
            if name is None:  # An option that we do not know may change anything.
                self.lacking[flag.lstrip("-")] = value or "1"
                while rest and not rest[-1].startswith("-"):
                    rest.pop()
            elif not value:
                raise InputError(f"{flag} needs a value; add one, or {JOIN_IT}")
            else:
                self._values[name] = value.lower()

    def _name(self, flag: str, value: str) -> str | None:
        """An option's long name. Letter case matters only in a short one."""
        word = flag.lstrip("-")
        if len(word) > 1:
            return self._names.get(word.lower())
        name, other = self._names.get(word), self._names.get(word.swapcase())
        is_too_large = name in _MOST and value.isdecimal() and parse_count(value) > _MOST[name or ""]
        if other and (name is None or is_too_large):
            raise InputError(
                f"{flag} {value[:80]} seems to have the wrong letter case; --{other} is -{word.swapcase()}"
            )
        return name

    def __getitem__(self, name: str) -> str:
        return self._values[name]

    def count(self, name: str, default: int = 0) -> int:
        with self._at(name):
            return parse_count(self[name]) if self[name] else default

    def sizes(self, name: str) -> list[int]:
        with self._at(name):
            return [parse_count(each) for each in self[name].split("x")]

    def scalar(self, name: str) -> float:
        with self._at(name):
            return parse_scalar(self[name])

    def require(self, name: str, fine: object) -> None:
        if not fine:
            self.lacking[name] = self[name]

    def layout(self, name: str) -> str:
        text = self[name] or "nchw"
        self.require(name, (known := text in ("nch", "ncw", "nchw", "ncdhw", "nhc", "nwc", "nhwc", "ndhwc")))
        return "nhwc" if known and text.endswith("c") else "nchw"

    def _at(self, name: str) -> contextlib.AbstractContextManager[None]:
        return about(f"--{name} {self[name][:80]}")


def _conv(flags: _Flags) -> Iterator[Fields]:
    layouts = {"layout": "in_layout", "layout_w": "fil_layout", "layout_out": "out_layout"}
    spelled = next((flags[name] for name in layouts.values() if flags[name]), "")
    axes = [axis for axis in "dhw" if axis in spelled] or list("dhw"[-min(max(flags.count("spatial_dim"), 1), 3) :])
    fields: Fields = {"n": flags.count("batchsize"), "c": flags.count("in_channels"), "k": flags.count("out_channels")}
    fields |= {key: "x".join(str(flags.count(f"{name}_{axis}")) for axis in axes) for key, name in _PER_AXIS.items()}
    fields |= {key: flags.layout(name) for key, name in layouts.items()}
    fields |= {"groups": flags.count("group_count"), "transposed": int(flags["mode"] == "trans")}
    if flags["mode"] == "trans":
        fields["k"] = _transposed_channels(flags)
    elif set(str(fields.pop("output_padding"))) - set("0x"):
        raise InputError(
            "-Y, -X and -% pad a transposed convolution's output; add -m trans, or check their letter case"
        )
    flags.require("math_type", flags.count("math_type") <= 1)
    if flags.count("math_type") == 0 and not flags.precision:  # miopenMathDefault, as against miopenMathPedantic.
        fields["tf32"] = 1
    flags.require("mode", flags["mode"] in ("conv", "trans"))
    flags.require("pad_mode", flags["pad_mode"] == "default")
    flags.require("pad_val", not flags.scalar("pad_val"))
    bias = bool(flags.count("bias"))
    if flags.is_miopen:
        mask = flags.count("forw") or 7
        wanted = [name for bit, name in ((1, "0"), (2, "x"), (4, "w+bias" if bias else "w")) if mask & bit]
        flags.require("forw", mask <= 7)
    else:
        wanted = [_BOO_GRADIENTS.get(flags.count("forw", 1), "0")]
        flags.require("forw", flags.count("forw", 1) in _BOO_GRADIENTS)
    for backward in wanted or ["0"]:
        yield fields | {"backward": backward, "bias": int(bias or "bias" in backward or backward == "1")}


def _transposed_channels(flags: _Flags) -> int:
    """MIOpen logs the output channels of one group, and its driver takes those of all.

    A command that was cut out of a log has lost the log's mark. It shows if the groups do not divide the channels.
    """
    channels, groups = flags.count("out_channels"), max(flags.count("group_count"), 1)
    is_per_group = flags.is_logged or (flags.is_miopen and channels % groups != 0)
    return channels * groups if is_per_group else channels


def _gemm(flags: _Flags) -> Iterator[Fields]:
    m, k, n = (flags.count(name) for name in ("a_h", "a_w", "b_w"))
    a, b = (bool(flags.count(name)) for name in ("transa", "transb"))
    if flags.is_miopen:
        by_column = bool(flags.count("iscolumnmajor"))
        layout = "".join("nt"[flag != by_column] for flag in (a, b, False))
        scalars = {
            "alpha": flags.scalar("alpha"),
            "beta": (beta := flags.scalar("beta")),
            "c": "inplace" if beta else "none",
        }
        yield {"m": m, "n": n, "k": k, "batch": flags.count("batch_count"), "layout": layout, **scalars}
        return
    m, k = k, m  # BOO sums over A's height.
    products = {1: (m, n, k, a, b), 2: (m, k, n, False, not b), 3: (k, n, m, not a, False)}
    flags.require("forw", flags.count("forw") in products)
    for name, default in (("batch_count", 1), ("alpha", 1), ("beta", 0), ("iscolumnmajor", 0)):
        flags.require(name, flags.scalar(name) == default)
    m, n, k, a, b = products.get(flags.count("forw"), products[1])
    yield {"m": m, "n": n, "k": k, "layout": "nt"[a] + "nt"[b]}


def _layer_norm(flags: _Flags) -> Iterator[Fields]:
    shape, split, mask = flags.sizes("input"), flags.count("normalized_dim"), flags.count("forw", 1)
    if split >= len(shape):
        raise InputError(
            f"--normalized_dim {split} is no axis of --input {flags['input']}; give one below {len(shape)}"
        )
    flags.require("forw", mask in (1, *range(2, 16, 2)))
    backward = "+".join(name for bit, name in ((2, "x"), (4, "weight"), (8, "bias")) if mask & bit)
    affine = int(bool(flags.count("mode") or mask & 12))
    sizes = {"rows": math.prod(shape[:split]), "cols": math.prod(shape[split:])}
    yield {**sizes, "eps": flags.scalar("eps"), "weight": affine, "backward": backward or "0"}


def _batch_norm(flags: _Flags) -> Iterator[Fields]:
    size = [flags.count(f"in_{axis}") for axis in ("dhw" if flags.count("in_d") else "hw")]
    fields: Fields = {"n": flags.count("batchsize"), "c": flags.count("in_channels"), "size": "x".join(map(str, size))}
    fields |= {"layout": flags.layout("layout"), "params": "f32"}
    if not flags.count("mode", int(not flags.is_miopen)):  # Each position has statistics of its own.
        fields |= {"c": flags.count("in_channels") * math.prod(size), "size": 1, "layout": "nchw"}
    flags.require("alpha", flags.scalar("alpha") == 1)
    flags.require("beta", not flags.scalar("beta"))
    forward, running = flags.count("forw"), bool(flags.count("run"))
    backward = bool(flags.count("back")) and not (flags.is_miopen and forward)  # Asked for both, MIOpen runs forward.
    flags.require("forw", forward <= 2)
    if flags.precision.endswith("fp32"):  # The weight has the input's type, and the gradient is f32.
        fields["params"] = _TYPES[flags.precision]
        flags.require("back", not backward)
    if backward:
        yield fields | {"backward": 1}
    elif forward == 2:
        # Older versions of MIOpen log the running statistics as -s.
        yield fields | {"training": int(not (running or (flags.is_logged and flags.count("save"))))}
    else:
        yield fields | {"running": int(running)}


_COMMANDS: Mapping[str, tuple[str, str, Callable[[_Flags], Iterator[Fields]]]] = {
    "conv": ("conv", _CONV, _conv),
    "gemm": ("matmul", _GEMM, _gemm),
    "layernorm": ("layer_norm", _LAYER_NORM, _layer_norm),
    "bnorm": ("batch_norm", _BATCH_NORM, _batch_norm),
}


def to_cases(command: str, words: Sequence[str], source: str, dialect: Dialect) -> list[Case]:
    name = next((name for name in _COMMANDS if command.startswith(name) and command.removeprefix(name) in _TYPES), None)
    if name is None:
        return [Case(f"{command}:{'_'.join(words).replace('#', '')}", source, f"kernelproof cannot check {command}")]
    op, table, meaning = _COMMANDS[name]
    flags, cases = _Flags(words, table, dialect, command.removeprefix(name)), []
    for fields in list(meaning(flags)):
        problem = make_problem(op, fields | {"dtype": _TYPES[flags.precision]})
        lacking = ", ".join(f"{key}={value}" for key, value in flags.lacking.items())
        whole = format_id(op, problem.fields() | flags.lacking).replace(" ", "").replace("#", "")
        solution = _solution(flags["solution"]) if name == "conv" else None
        cases.append(Case(tagged(whole, solution), source, lacking and f"kernelproof cannot check {lacking}"))
    return cases


def _solution(name: str) -> Solution | None:
    """A solver's number or name. 0 and negative numbers leave the choice to MIOpen."""
    return Solution("miopen", name) if re.fullmatch(r"\w+", name) and name != "0" else None
