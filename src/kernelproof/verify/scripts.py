"""A failing call as one Python file for a bug report. It does without kernelproof wherever it can."""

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
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.numerics.formats import PACKED_F4
from kernelproof.numerics.gather import GatherView
from kernelproof.numerics.spread import Trend, TrendKind
from kernelproof.numerics.tensor_spec import TensorSpec
from kernelproof.ops import is_in_file
from kernelproof.ops.base import Problem
from kernelproof.ops.sample import Sample
from kernelproof.verify import wording
from kernelproof.verify.bound_backend import BoundBackend
from kernelproof.verify.check import sampling_on
from kernelproof.verify.failure import Failure, FailureKind
from kernelproof.verify.guards import output_guard, poison_for, sentinel
from kernelproof.verify.options import Options
from kernelproof.verify.sample_stream import SampleStream
from kernelproof.verify.verdict import Verdict

_ATTEMPTS = 50  # For a fault that comes and goes.
_LARGE = 1 << 24  # Elements, from which the script's fp64 reference is of one slice alone.


def write_script(bound: BoundBackend, problem: Problem, options: Options, verdict: Verdict | None) -> str:
    """The script for a verdict's failing call. Without a verdict, as for a crash, it makes the first call."""
    failure = verdict.findings.failure if verdict is not None else None
    if failure is None:
        message = "the process ends, or hangs" if verdict is None else verdict.reason
        failure = Failure(FailureKind.EXITED, message, variant=options.variant)
    bound = bound.fitting(problem)
    backend, device, is_torch = bound.backend, bound.device, bound.device.arrays == "torch"
    samples = SampleStream(problem, HOST, sampling_on(device.target, options))
    sample = next(itertools.islice(samples, failure.call_index, None))
    output = failure.wrong_output or problem.output
    caller = problem.op.caller(backend.variant_for(problem, device.is_gpu).kernel, problem)
    given = [*problem.inputs, *(spec for spec in problem.outputs if spec.name in (*caller.takes, *problem.in_place))]
    is_built_in = not problem.op.has_torch_reference
    if backend.source and is_built_in:
        kernel = backend.source(problem, device.is_gpu, output.name, failure.variant)
    else:
        kernel = _loading(bound, problem, failure.variant) + caller.source(output.name)
    reference, free = "", _free_axes(problem, output)
    if is_built_in and (free or sum(spec.size for spec in (*problem.inputs, output)) < 8 * _LARGE):
        reference = reference_source(problem, output.name) if is_torch else _numpy_reference(problem)
    loads_the_problem = "parse_problem(" in kernel and is_in_file(str(problem))
    template = _sections(
        importlib.resources.files("kernelproof.verify").joinpath("script.template").read_text(),
        torch=is_torch,
        gpu=device.is_gpu,
        numpy=not is_torch,
        narrow=not is_torch and not all(hasattr(np, spec.format.array_name) for spec in (*given, output)),
        file="runpy." in kernel,
        folder=loads_the_problem,
        os="runpy." in kernel or loads_the_problem,
        bias="attention.bias" in kernel + reference,
        reference=bool(reference),
        slices=bool(reference and free),
        guards=bool(failure.illegal_writes),
        together=failure.joint_error is not None,
    )
    seen = f"Seen on {device.target} with {device.arrays} {importlib.metadata.version(device.arrays)}."
    reason = wording.failure_reason(failure) if verdict is None else verdict.reason
    summary = [str(problem), *filter(None, (reason, wording.cause(failure))), seen]
    if verdict is not None and (failure.needs or failure.requirement):
        summary.append(f"This script makes only a plain call, which may pass. To see the failure: {verdict.reproducer}")
    aliases = {source: name for name, source in problem.in_place.items() if source != name}
    return string.Template(template).substitute(
        summary="\n".join(f"# {line}" for part in summary for line in textwrap.wrap(part, 118)),
        folder=repr(str(Path.cwd())),
        kernel=kernel.rstrip(),
        reference=reference.rstrip(),
        operands="\n".join(_layout(spec, sample, is_torch=is_torch) for spec in given),
        aliases="".join(f'    t["{source}"] = t["{name}"]\n' for source, name in aliases.items()),
        device=repr(device.name),
        output=output.name,
        order=output.fold_order,
        shape=output.folded_shape,
        due=(output.shape, output.format.array_name),
        free=free,
        written=[*(spec.name for spec in problem.outputs), *problem.clobbered],
        attempts=max(options.repeat, _ATTEMPTS) if failure.is_intermittent else options.repeat,
        data=_data(sample, output, together=failure.joint_error is not None),
        **(_measuring(failure.joint_error.trend) if failure.joint_error else {}),
    )


def _sections(template: str, **wanted: bool) -> str:
    """A line that starts with `?NAME ` stays only if that is wanted."""
    return re.sub(
        r"(?m)^((?:\?\w+ ?)+)(.*\n)",
        lambda found: found[2] if all(wanted[name[1:]] for name in found[1].split()) else "",
        template,
    )


def _layout(spec: TensorSpec, sample: Sample, *, is_torch: bool) -> str:
    fmt, is_input = spec.format, spec in sample.problem.inputs
    dtype = fmt.array_name
    if is_torch and fmt is PACKED_F4:
        dtype = "float4_e2m1fn_x2"
    elif is_torch and fmt.kind in ("f6", "f4"):
        dtype = "uint8"
    memory = f"{spec.folded_shape}, {spec.folded_strides}, {spec.start}, {spec.offset + spec.span}"
    around = f"np.{fmt.bits_dtype.name}({poison_for(sample.call).bits(fmt) if is_input else output_guard(fmt)})"
    unwritten = None if is_input or spec.name in sample.problem.in_place else sentinel(fmt)
    return f'    "{spec.name}": ("{dtype}", {spec.shape}, {spec.strides}, ({memory}, {around}, {unwritten})),'


def _measuring(trend: Trend) -> dict[str, str]:
    """How a script measures values that are wrong together. The fault shows while half of it is left."""
    if trend.kind is TrendKind.SCALE:
        measured, measure, seen = (
            "mean relative error",
            "error @ (weight * due) / np.sum((weight * due) ** 2)",
            trend.size,
        )
    elif trend.kind is TrendKind.OFFSET:
        measured, measure, seen = "mean error", "error.sum() / weight.sum()", trend.size
    else:
        measured, measure, seen = (
            "weighted root mean square error",
            "np.sqrt(np.mean(error**2))",
            trend.root_mean_square,
        )
    return {"measured": measured, "measure": measure, "seen": f"{seen:.3g}"}


def _data(sample: Sample, output: TensorSpec, *, together: bool) -> str:
    problem, tables = sample.problem, dict[str, Any]()
    for name, source in ({spec.name: spec.name for spec in problem.inputs} | dict(problem.in_place)).items():
        _store(tables, name, sample.inputs.get(source, ()), lambda table: table.bits)
    wide = np.float64 if output.format.precision > 24 else np.float32
    answers = sample.answers.get(output.name, ())
    _store(tables, "allowed", answers, lambda allowed: np.stack([allowed.low, allowed.high], -1).astype(wide))
    if together:
        joint = sample.joint_answers[output.name]
        tables |= {"together.due": joint.estimate.reference, "together.weight": joint.weights()}
        for name, (codes, places) in (("rows", joint.rows), ("cols", joint.columns)):
            tables[f"together.{name}"] = np.arange(codes.stop)[codes] if places is None else places
    np.savez_compressed(archive := io.BytesIO(), **tables)
    return base64.encodebytes(archive.getvalue()).decode().rstrip()


def _store(tables: dict[str, Any], name: str, views: Iterable[GatherView[Any]], values: Callable[[Any], Any]) -> None:
    stored: dict[int, tuple[int, Any]] = {}  # Views share their tables.
    index = []
    for number, view in enumerate(views):
        table, _ = stored.setdefault(id(view.content), (number, view.content))
        if table == number:
            tables[f"{name}.table{number}"] = values(view.content)
        for part, codes, length in (("rows", view.rows, view.shape[1]), ("cols", view.columns, view.shape[2])):
            codes = np.arange(length, dtype=np.int32) if codes is None else codes
            tables[f"{name}.{part}{number}"] = np.broadcast_to(codes, (view.shape[0], length))
        index.append([table, *view.origin])
    tables[name] = np.array(index, np.int64)


def _free_axes(problem: Problem, output: TensorSpec) -> dict[str, dict[int, int]]:
    """The axes of a large problem's inputs that go with an axis of the output."""
    inputs = {*(spec.name for spec in problem.inputs), *problem.in_place.values()}
    if sum(spec.size for spec in (*problem.inputs, output)) < _LARGE:
        return {}
    if output.is_matrix:
        batch = (-3,) if "batch" in output.axes else ()
        shared = {"a": (-2, *batch), "b": (-1, *batch), "c": (-2, -1, *batch)}
        return {name: {axis: axis for axis in shared[name]} for name in sorted(inputs)} if inputs <= set(shared) else {}
    if (free := problem.op.free_axis) not in output.axes:
        return {}
    return {
        spec.name: {spec.axes.index(free): output.axes.index(free)}
        for spec in (*problem.inputs, *(spec for spec in problem.outputs if spec.name in problem.in_place))
        if free in spec.axes and spec.shape[spec.axes.index(free)] > 1
    }


def _numpy_reference(problem: Problem) -> str:
    """The reference of a plain matmul. A script on NumPy arrays has none for other problems."""
    is_plain = (
        problem.name == "matmul" and len(problem.outputs) == 1 and set(problem.scalars) <= {"alpha", "beta", "sparse"}
    )
    if not is_plain or any(spec.name not in ("a", "b", "c") or "packed" in spec.format.name for spec in problem.inputs):
        return ""
    alpha, beta = problem.scalars.get("alpha", 1), problem.scalars.get("beta")
    result = f"{alpha} * (a @ b)" if alpha != 1 else "a @ b"
    if beta:
        result += f" + {beta} * c"
    return f"def reference(a, b, c=None, **_):\n    return {result}\n" if alpha else ""


def _loading(bound: BoundBackend, problem: Problem, variant: str) -> str:
    """Python text that defines `function`, the kernel, pinned to one variant."""
    file, _, name = bound.backend.name.rpartition(":")
    if file.endswith(".py"):
        path = Path(file).resolve()
        lines = [
            f"FILE = {str(path)!r}",
            "sys.path.insert(0, os.path.dirname(FILE))",
            "names = runpy.run_path(FILE)",
            f"function = names[{name!r}]",
        ]
    else:  # The kernel is kernelproof's own.
        chosen = f"variant_for(problem, {bound.device.is_gpu})"
        if variant and bound.backend.variant_named:
            chosen = f"variant_named(problem, {bound.device.is_gpu}, {variant!r})"
        lines = [
            "from kernelproof.backends import load_backend",
            "from kernelproof.ops import parse_problem",
            "",
            f"problem = parse_problem({str(problem)!r})",
            f"function = load_backend({bound.backend.name!r}).{chosen}.kernel",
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
