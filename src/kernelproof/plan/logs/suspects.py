"""Tell the lines that look like a case, though no reader takes them, from the other lines of a log.

Passing over such a line would lose its case, so each is an error.
"""

import re

from kernelproof.ops import REGISTRY
from kernelproof.plan.refusals import JOIN_IT

PROGRAM = re.compile(r"(?:rocblas|hipblaslt)-bench|MIOpenDriver", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"(?:(?:export|local|readonly|declare|set)\s+)?(\w+)=(?:\"[^\"]*\"|'[^']*'|\(.*\)|\S*)\s*;?$")
_CALLED_VARIABLE = re.compile(
    r"\$\{?(\w++)[^\s}$]*+\}?\"?\s+[\"']?(?:-[-a-z]|\$|conv|bnorm|gemm|layernorm)", re.IGNORECASE
)
_PROGRAM_VARIABLE = re.compile(r"(?:^|_)(?:bench|driver)(?:_(?:bin|exe|cmd))?$", re.IGNORECASE)
_SIZE = re.compile(r"(?<![\w-])-([a-zA-Z])[\"']?[\s=,]+[\"']?[\d$]")
_GEMM_OPTION = re.compile(
    r"(?<![\w-])(?:--size[mnk]|--trans(?:pose)?[ab]|--[ab]_type|-f\s+\w*gemm\w*)\b", re.IGNORECASE
)
_DRIVER_COMMAND = re.compile(
    r"(?<![\w/.-])(?:conv|gemm|layernorm|bnorm)(?:b?fp\d+|int8)*\s+--?\w+[\s=]+[\d$]|--in_channels\s+\d+\s+--in_[hd]\b",
    re.IGNORECASE,
)
_NAME_THE_PROGRAM = (
    f"this looks like a case, but names no bench program or driver; start it with the program's name, {JOIN_IT}"
)
_OTHER_FORMS = (
    (
        r"^(?:conv|gemm|layernorm|bnorm)(?:b?fp\d+)*$",
        f"this command has no options; give its sizes, {JOIN_IT}",
    ),
    (
        rf"^(?:-\s*)?\{{?\s*op\s*:|\b(?:{'|'.join(REGISTRY)})(?::\s?| )[a-z]+=[\w^+.-]+,\w"
        r"|(?-i:^(?:-\s*)?[\w:]*(?:\bm=\d+,n=\d+,k=|(?:=\w+,\w+)+?(?<=,dtype)=))",
        "this looks like a case, but is neither a bench command nor a problem on a line of its own; "
        "correct it, move it",
    ),
    (
        r"^(?:-\s*)?(?:rocblas_)?function\s*:\s*\W?(?:matmul|\w*gemm)"
        r"|[{,]\s*(?:rocblas_)?function\s*:|\btransA: \S+, \w",
        f"this looks like a profile line; write it on one line as - {{ function: ..., M: ... }}, {JOIN_IT}",
    ),
    (
        r"\btransA\"?\s*[,;\t]\s*\"?transB\b",
        "this header has no hipblaslt-Gflops or rocblas-Gflops to show which program printed it; "
        f"restore that column, {JOIN_IT}",
    ),
    (
        r"^rocblas_\w*gemm\w*,[ntc],[ntc],",
        "this is rocBLAS's trace, which kernelproof does not read; record the calls with ROCBLAS_LAYER=2",
    ),
    (
        r"(?<!\w)[ntc]\"?[,;\t]\s?\"?[ntc]\"?(?:[,;\t]\s?\"?\d+\"?){3}|\d_r,[bfi]+\d+_r\b",
        "this looks like a row of a bench program's output, but fits no header above it; add its header",
    ),
    (
        r"TunableOp_|\b[nt]{2}_\d+_\d+_\d+_ld_",
        f"this looks like a row of a TunableOp file, but names no operation; complete it, {JOIN_IT}",
    ),
    (
        r"\b[abcd]desc=\[|\bcomputeDesc=\[|\[type=[rc]_\d|\bld=\d+\]",
        f"this looks like a trace of a matmul, but is not a complete line of hipBLASLt's log; complete it, {JOIN_IT}",
    ),
    (r"\bMIOpen\(\w+\): Command\b|\[LogCmd", f"this line of MIOpen's log has lost its command; complete it, {JOIN_IT}"),
    (r"\baten::\w+\s+[\"']\[\[", "this looks like a command for BOO; start the line with it"),
)
# Each of the patterns above needs one of these. Most lines of a log have none, and this is far quicker to tell.
_HINT = re.compile(
    r"command|logcmd|"
    r"-[a-z]|\$|op\s*:|=\S*,[^ ]|function|transa|[ntc]\"?[,;\t]\s?\"?[ntc]|_r,|op_|_ld_|=\[|\[type=|ld=|aten::|^\w+$"
)
_FORMS = [(re.compile(pattern, re.IGNORECASE), message) for pattern, message in _OTHER_FORMS]


class Suspects:
    """It remembers the variables that a script gives a program's name."""

    def __init__(self) -> None:
        self._programs: set[str] = set()

    def note_assignment(self, line: str) -> None:
        if "=" in line and (assignment := _ASSIGNMENT.match(line)) and PROGRAM.search(line):
            self._programs.add(assignment[1])

    def complaint(self, line: str) -> str | None:
        """Why the line looks like a case, with the way out."""
        if not _HINT.search(line.lower()):
            return None
        sizes = set(_SIZE.findall(line))
        for variable in _CALLED_VARIABLE.finditer(line):
            is_program = variable[1] in self._programs or _PROGRAM_VARIABLE.search(variable[1])
            if is_program or (variable.start() <= 1 and (sizes & set("mk") or _GEMM_OPTION.search(line))):
                return (
                    f"this looks like a case, but names no bench program or driver, since kernelproof does not "
                    f"expand the variable ${variable[1]}; write it out, or give what `bash -x` prints"
                )
        has_sizes = len({size.lower() for size in sizes} & set("mnk")) > 1 or len(sizes & set("ncHWkyx")) > 2
        # A variable may hold some of the options. The line that uses it is the one to blame.
        has_options = not _ASSIGNMENT.match(line) and (_GEMM_OPTION.search(line) or _DRIVER_COMMAND.search(line))
        if has_sizes or has_options:
            return f"{_NAME_THE_PROGRAM}, or make it a comment"
        return next((f"{message}, or make it a comment" for form, message in _FORMS if form.search(line)), None)
