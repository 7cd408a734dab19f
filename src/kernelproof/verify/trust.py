"""A GPU draws and solves the very samples that it is tested on, so the host checks its work.

People bring up new chips with this tool. A chip that gets our own arithmetic wrong must not pass or fail kernels.
"""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from kernelproof.devices import open_device
from kernelproof.devices.buffer import Buffer
from kernelproof.devices.eager import EagerExecutor
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.devices.tasks import FindDifferent, FindOutside, Write
from kernelproof.errors import SetupError
from kernelproof.numerics.arrays import Array, Arrays
from kernelproof.numerics.gather import GatherView, Table
from kernelproof.numerics.intervals import Intervals
from kernelproof.ops import REGISTRY, parse_problem
from kernelproof.ops.base import Op, Pass
from kernelproof.ops.sample import Sample, Sampling
from kernelproof.verify.engine import Engine

_STAND_IN = "layer_norm"  # Its probe serves for an operation that has none, as a defined one.
_AGREEMENT = 1e-9  # Of two fp64 references, relative to their largest finite value.


def require_trust(engine: Engine, op: Op) -> None:
    """Raise SetupError unless the device agrees with the host on the operation's probe. It is tried once."""
    if engine.xp is not HOST:
        _try_probe(engine, op if op.probe else REGISTRY[_STAND_IN])


def distrust(engine: Engine, what: str) -> SetupError:
    return SetupError(
        f"{engine.device.name} and the CPU disagree on {what}, so this GPU cannot be trusted to judge kernels; "
        'give compare="host", or --compare host, to solve and compare on the CPU'
    )


def have_same_inputs(sample: Sample, on_host: Sample) -> bool:
    """Whether two namespaces have drawn the same bits and the same maps."""
    for name, views in on_host.inputs.items():
        for view, host_view in zip(sample.inputs[name], views, strict=True):
            if not (
                _have_same_maps(sample.xp, view, host_view)
                and _is_same(sample.xp, view.content.bits, host_view.content.bits)
            ):
                return False
    return True


def have_same_answers(sample: Sample, on_host: Sample) -> bool:
    """Whether two namespaces allow the same values, but for the order in which they add in fp64."""
    for name, views in on_host.answers.items():
        for view, host_view in zip(sample.answers[name], views, strict=True):
            if not (_have_same_maps(sample.xp, view, host_view) and _agree(sample.xp, view.content, host_view.content)):
                return False
    return True


@functools.cache
def _try_probe(engine: Engine, op: Op) -> None:
    problem = parse_problem(f"{op.name}:{op.probe}")
    for sample in op.samples(problem, engine.xp, Sampling()):
        if not isinstance(sample, Sample):
            continue
        on_host = sample.on(HOST)
        if not (have_same_inputs(sample, on_host) and have_same_answers(sample, on_host)):
            raise distrust(engine, f"the {sample.call.kind} pass of {problem}")
        if sample.call.kind is Pass.EXACT and not _executor_works(engine, on_host):
            raise distrust(engine, f"filling and comparing the output of {problem}")


def _executor_works(engine: Engine, on_host: Sample) -> bool:
    """Whether the executor writes an output's right values as the host does, and then finds one that is changed."""
    device, host, spec = engine.device, open_device(), on_host.problem.output
    answers = list(on_host.answers[spec.name])
    right = [_with_content(view, Table(spec.format.encode(view.content.reference))) for view in answers]
    buffer, host_buffer = Buffer(device, spec), Buffer(host, spec)
    engine.executor.write(Write(buffer.bits, view) for view in right)
    EagerExecutor(host).write(Write(host_buffer.bits, view) for view in right)

    def found() -> Iterable[object]:
        changed = [FindDifferent("changed", buffer.bits, view) for view in right]
        return engine.executor.search([*changed, *(FindOutside("outside", buffer.bits, view) for view in answers)])()

    if found() or not np.array_equal(device.download(buffer.bits), host_buffer.bits):
        return False
    buffer.bits[-1, -1, -1] ^= 1 << (8 * spec.format.itemsize - 2)
    return found() == {"changed", "outside"}


def _with_content(view: GatherView[Intervals], table: Table) -> GatherView[Table]:
    return GatherView(view.origin, view.shape, view.rows, view.columns, table)


def _have_same_maps(xp: Arrays, view: GatherView[Any], host_view: GatherView[Any]) -> bool:
    return _is_same(xp, view.rows, host_view.rows) and _is_same(xp, view.columns, host_view.columns)


def _is_same(xp: Arrays, array: Array | None, on_host: Array | None) -> bool:
    if array is None or on_host is None:
        return array is on_host
    return np.array_equal(xp.to_numpy(array), on_host)


def _agree(xp: Arrays, allowed: Intervals, on_host: Intervals) -> bool:
    tables = Table(xp.to_numpy(allowed.start.bits)), Table(xp.to_numpy(allowed.limit.bits))
    fetched = Intervals(allowed.format, xp.to_numpy(allowed.reference), *tables, xp.to_numpy(allowed.excludes_zero))
    largest = np.max(abs(on_host.reference), initial=0, where=np.isfinite(on_host.reference))
    # An end that lies at a tie may round either way. It may also be far larger than any reference.
    spacing = 2 * allowed.format.roundoff + _AGREEMENT
    with np.errstate(all="ignore"):
        pairs = (
            (fetched.reference, on_host.reference, 0),
            (fetched.low, on_host.low, spacing),
            (fetched.high, on_host.high, spacing),
        )
        return all(
            np.allclose(ours, theirs, rtol, _AGREEMENT * largest, equal_nan=True) for ours, theirs, rtol in pairs
        )
