"""Find the kernel calls in a trace that PyTorch's profiler exported."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kernelproof.errors import InputError, about
from kernelproof.plan.case import Case
from kernelproof.plan.formats import File
from kernelproof.plan.shapes import aten

_EVENTS = re.compile(r'"traceEvents"\s*:\s*\[|\A\s*\[(?=\s*\{[^{}]*"ph"\s*:)')  # Or the bare list.
_BETWEEN = re.compile(r"[\s,]*")
_ARGUMENTS = ("Input Dims", "Input type", "Input Strides", "Concrete Inputs")
_RECORD = "record it with torch.profiler.profile(record_shapes=True), in torch 2.3 or later"
# Kernels of our operations that have no meaning here yet. Leaving them out in silence would look like a check.
_KINDRED = re.compile(
    r"""aten::_?(
        \w*(_mm|_mm_v2|_attention|_attention_forward|_attention_backward) | \w*_rnn\w* | mv | addmv_? | v?dot | addbmm_?
      | (cudnn|miopen|mkldnn)_(\w*convolution\w*|batch_norm|linear)
      | native_batch_norm_legit\w* | batch_norm_(with|no)_update\w* | batch_norm_(elemt|backward_elemt)
    )""",
    re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class _Call:
    name: str
    thread: str
    start_us: float
    end_us: float
    arguments: tuple[Any, ...]
    line: int


def recognise(text: str) -> bool:
    return text.lstrip()[:1] in "{[" and bool(_EVENTS.search(text))


def read(file: File) -> Iterator[Case]:
    known: dict[str, Case] = {}
    for call in sorted(_outermost(_calls(file)), key=lambda call: call.line):
        source = f"{file.path}:{call.line}"
        with about(source):
            if None in call.arguments:
                raise InputError(f"{call.name} has no shapes; {_RECORD}")
            if (key := repr((call.name, call.arguments))) not in known:
                dims, types, strides, values = call.arguments
                known[key] = aten.to_case(call.name, dims, types, strides, values, source, file.notes)
        yield known[key]


def _calls(file: File) -> Iterator[_Call]:
    """One event at a time, which tells its line and keeps the others out of memory."""
    text, decoder, opening = file.text, json.JSONDecoder(strict=False), _EVENTS.search(file.text)
    assert opening is not None
    end, counted, line = opening.end(), 0, 1
    while (gap := _BETWEEN.match(text, end)) and text[(start := gap.end()) : start + 1] != "]":
        line, counted = line + text.count("\n", counted, start), start
        try:
            event, end = decoder.raw_decode(text, start)
            # The decoder lets a string hold a line break, so a wrap may have fallen within a key or a name.
            event = {key.replace("\n", "").lower(): value for key, value in event.items()}
            name = str(event.get("name")).replace("\n", "").lower()
            if name in aten.SIGNATURES or _KINDRED.fullmatch(name):
                if "\\n" in json.dumps(event.get("args")):
                    raise ValueError
                began, arguments = float(event["ts"]), tuple(map(event.get("args", {}).get, _ARGUMENTS))
                thread = f"{event.get('pid')} {event.get('tid')}"
                yield _Call(name, thread, began, began + float(event["dur"]), arguments, line)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError):
            raise InputError(
                f"{file.path}:{line}: this event is damaged, wrapped or cut short; export the trace again"
            ) from None
    if second := _EVENTS.search(text, end):
        line += text.count("\n", counted, second.start())
        raise InputError(f"{file.path}:{line}: a second trace starts here; give each as a file of its own")


def _outermost(calls: Iterator[_Call]) -> list[_Call]:
    """What a call does inside is its own business. Only under autocast does it call itself, with the real types."""
    kept: list[_Call] = []
    outer = None
    for call in sorted(calls, key=lambda call: (call.thread, call.start_us, -call.end_us)):
        if outer is None or outer.thread != call.thread or call.start_us >= outer.end_us:
            kept.append(outer := call)
        elif call.name == outer.name and call.arguments[1] != outer.arguments[1]:
            kept[-1] = call
    return kept
