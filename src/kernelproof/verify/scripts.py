"""A failing call as one Python file that does not need kernelproof, for a bug report."""

import base64
import importlib.metadata
import importlib.resources
import io
import itertools
import re
import string
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from kernelproof.backends import reference_source
from kernelproof.backends.base import TUNING
from kernelproof.numerics.expansion import Patch
from kernelproof.numerics.formats import PACKED_F4
from kernelproof.numerics.layout import Operand
from kernelproof.ops.base import Problem, Trial
from kernelproof.results.outcome import Outcome
from kernelproof.verify.calling import caller_for
from kernelproof.verify.check import sampling_on
from kernelproof.verify.guards import output_guard, poison_for, sentinel
from kernelproof.verify.lane import Lane
from kernelproof.verify.options import Options
from kernelproof.verify.verdict import Verdict

_ATTEMPTS = 50  # For a fault that comes and goes.
_LARGE = 1 << 24  # Elements, from which the script's fp64 reference is of one slice alone.


def write_script(lane: Lane, problem: Problem, options: Options, verdict: Verdict | None) -> str:
    """Without a verdict, as for a crash, it makes the first call."""
    if verdict is None:
        verdict = Verdict(str(problem), Outcome.CRASHED, "the process ends, or hangs", _variant=options.variant)
    lane = lane.fitting(problem)
    device, is_torch = lane.device, lane.device.arrays == "torch"
    trial = next(itertools.islice(problem.trials(sampling_on(device.target, options)), verdict._number, None))
    output = next(each for each in problem.outputs if verdict._output in ("", each.name))
    caller = caller_for(lane.backend.kernel_for(problem, device.is_gpu), problem)
    given = [*problem.inputs, *(each for each in problem.outputs if each.name in (*caller.takes, *problem.in_place))]
    if lane.backend.source and not problem.is_defined:
        kernel = lane.backend.source(problem, device.is_gpu, output.name, verdict._variant)
    else:
        kernel = _loading(lane, problem, verdict._variant) + caller.source(problem, output.name)
    reference, free = "", _free_axes(problem, output)
    if not problem.is_defined and (free or sum(each.size for each in (*problem.inputs, output)) < 8 * _LARGE):
        reference = reference_source(problem, output.name) if is_torch else _numpy_reference(problem)
    template = _sections(
        importlib.resources.files("kernelproof.verify").joinpath("script.template").read_text(),
        torch=is_torch,
        gpu=device.is_gpu,
        numpy=not is_torch,
        narrow=not is_torch and not all(hasattr(np, each.format.array_name) for each in (*given, output)),
        file="runpy." in kernel,
        bias="attention.bias" in kernel + reference,
        reference=bool(reference),
        slices=bool(reference and free),
        guards=verdict._trespassed,
    )
    seen = f"Seen on {device.target} with {device.arrays} {importlib.metadata.version(device.arrays)}."
    summary = [str(problem), *filter(None, (verdict.reason, verdict.cause)), seen]
    aliases = {source: name for name, source in problem.in_place.items() if source != name}
    return string.Template(template).substitute(
        summary="\n".join(f"# {line}" for part in summary for line in textwrap.wrap(part, 118)),
        kernel=kernel.rstrip(),
        reference=reference.rstrip(),
        operands="\n".join(_layout(each, problem, trial, is_torch=is_torch) for each in given),
        aliases="".join(f'    t["{source}"] = t["{name}"]\n' for source, name in aliases.items()),
        device=repr(device.name),
        output=output.name,
        order=output.axes.order if output.axes else list(range(2 + problem.batched)),
        shape=output.shape,
        due=(output.seen(batched=problem.batched)[0], output.format.array_name),
        free=free,
        written=[*(each.name for each in problem.outputs), *problem.clobbered],
        attempts=max(options.repeat, _ATTEMPTS * ("intermittent" in (verdict.cause or ""))),
        data=_data(problem, trial, output),
    )


def _sections(template: str, **wanted: bool) -> str:
    """A line that starts with `?NAME ` stays only if that is wanted."""
    return re.sub(
        r"(?m)^((?:\?\w+ ?)+)(.*\n)",
        lambda found: found[2] * all(wanted[name[1:]] for name in found[1].split()),
        template,
    )


def _layout(operand: Operand, problem: Problem, trial: Trial, *, is_torch: bool) -> str:
    fmt, is_input = operand.format, operand in problem.inputs
    dtype = fmt.array_name
    if is_torch:
        dtype = "float4_e2m1fn_x2" if fmt is PACKED_F4 else "uint8" if fmt.kind in ("f6", "f4") else dtype
    shape, strides = operand.seen(batched=problem.batched)
    memory = f"{operand.shape}, {operand.strides}, {operand.start}, {operand.offset + operand.span}"
    around = f"np.{fmt.bits_dtype.name}({poison_for(trial).bits(fmt) if is_input else output_guard(fmt)})"
    unwritten = None if is_input or operand.name in problem.in_place else sentinel(fmt)
    return f'    "{operand.name}": ("{dtype}", {shape}, {strides}, ({memory}, {around}, {unwritten})),'


def _data(problem: Problem, trial: Trial, output: Operand) -> str:
    tables: dict[str, Any] = {}
    for name, source in ({each.name: each.name for each in problem.inputs} | dict(problem.in_place)).items():
        _store(tables, name, trial.data(source), lambda table: table.bits)
    wide = np.float64 if output.format.precision > 24 else np.float32
    _store(tables, "allowed", trial.answers(output.name), lambda each: np.stack([each.low, each.high], -1).astype(wide))
    np.savez_compressed(archive := io.BytesIO(), **tables)
    return base64.encodebytes(archive.getvalue()).decode().rstrip()


def _store(tables: dict[str, Any], name: str, patches: Iterable[Patch[Any]], values: Callable[[Any], Any]) -> None:
    stored: dict[int, tuple[int, Any]] = {}  # Patches share their tables.
    index = []
    for number, patch in enumerate(patches):
        table, _ = stored.setdefault(id(patch.content), (number, patch.content))
        if table == number:
            tables[f"{name}.table{number}"] = values(patch.content)
        tables[f"{name}.rows{number}"], tables[f"{name}.cols{number}"] = patch.rows, patch.cols
        index.append([table, *patch.origin])
    tables[name] = np.array(index, np.int64)


def _free_axes(problem: Problem, output: Operand) -> dict[str, dict[int, int]]:
    """Of a large problem: for each input, its axes that go with an axis of the output."""
    inputs = {*(each.name for each in problem.inputs), *problem.in_place.values()}
    if sum(each.size for each in (*problem.inputs, output)) < _LARGE:
        return {}
    if not output.axes:
        shared = {"a": (-2,), "b": (-1,), "c": (-2, -1)}
        if not inputs <= set(shared):
            return {}
        return {name: {axis: axis for axis in (*shared[name], *[-3] * problem.batched)} for name in sorted(inputs)}
    if (free := problem.free_axis) not in output.axes.names:
        return {}
    axis = output.axes.names.index(free)
    return {
        each.name: {each.axes.names.index(free): axis}
        for each in (*problem.inputs, *(each for each in problem.outputs if each.name in problem.in_place))
        if each.axes and free in each.axes.names and each.axes.shape[each.axes.names.index(free)] > 1
    }


def _numpy_reference(problem: Problem) -> str:
    plain = problem.op == "matmul" and len(problem.outputs) == 1 and set(problem.scalars) <= {"alpha", "beta"}
    if not plain or any(each.name not in ("a", "b", "c") or "packed" in each.format.name for each in problem.inputs):
        return ""
    alpha, beta = problem.scalars.get("alpha", 1), problem.scalars.get("beta")
    terms = [f"{alpha} * (a @ b)" if alpha != 1 else "a @ b", *[f"{beta} * c"] * bool(beta)]
    return f"def reference(a, b, c=None, **_):\n    return {' + '.join(terms)}\n" if alpha else ""


def _loading(lane: Lane, problem: Problem, variant: str) -> str:
    """Defines `function`."""
    file, _, name = lane.backend.name.rpartition(":")
    if file.endswith(".py"):
        path = Path(file).resolve()
        lines = [
            f"FILE = {str(path)!r}",
            "sys.path.insert(0, os.path.dirname(FILE))",
            "names = runpy.run_path(FILE)",
            f"function = names[{name!r}]",
        ]
    else:  # The kernel is kernelproof's own.
        lines = [
            "from kernelproof.backends import load_backend",
            "from kernelproof.ops import parse_problem",
            "",
            f"problem = parse_problem({str(problem)!r})",
            f"function = load_backend({lane.backend.name!r}).kernel_for(problem, {lane.device.is_gpu})",
            'names = getattr(function, "__globals__", {})',
        ]
    for tuner, settings in re.findall(r"(\w+)\((.*?num_stages=.*?)\)", variant):
        lines += [
            f"tuner, wanted = names[{tuner!r}], set({settings.split(',')!r})",
            "tuner.configs = [c for c in tuner.configs if wanted <= {f'{k}={v}' for k, v in c.all_kwargs().items()}]",
        ]
    if variant == TUNING:
        lines += [
            "from triton.runtime.autotuner import Autotuner",
            "Autotuner.do_bench = staticmethod(lambda launch, **_: [launch() or 1.0] * 3)  # This timer needs no GPU.",
        ]
    return "\n".join(lines) + "\n\n\n"
