"""A solution of the library as a kernel on torch tensors. Its other solutions are its variants."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from kernelproof.backends.blaslt.api import Solution
from kernelproof.backends.blaslt.gemm import Gemm
from kernelproof.ops.variant import Variant

# It gives the operands that a library wants to lie otherwise in memory, by their names.
Rearrange = Callable[[Gemm, Mapping[str, Tensor]], dict[str, Tensor]]


class Plan(Protocol):
    """One problem as a library has been told it. Only one thread calls it at a time."""

    gemm: Gemm
    workspace_bytes: int  # The least that a call is given. A solution that needs more gets more.

    def first_choice(self) -> Solution: ...

    def solutions(self, most: int) -> Iterator[Solution]: ...

    def run(self, solution: Solution, addresses: Mapping[str, int], workspace: int, stream: int) -> None: ...


def first_choice(plans: Sequence[Plan], rearrange: Rearrange | None = None) -> Variant:
    """The library's own choice, which knows of the other solutions. There is one plan for each thread."""
    kernel = _Kernel(plans, plans[0].first_choice(), rearrange)
    # Listing may take seconds, and the search for a failure's cause checks the same kernel several times.
    discover = functools.cache(functools.partial(_solutions, kernel))
    return Variant(kernel, kernel.solution.name, discover=discover)


def only(plans: Sequence[Plan], solution: Solution, rearrange: Rearrange | None = None) -> Variant:
    """One solution, with no others beside it."""
    return Variant(_Kernel(plans, solution, rearrange), solution.name, discover=lambda most: (solution.name, []))


def _solutions(first: "_Kernel", most: int | None) -> tuple[str, list[Variant]]:
    plan, best = first.plans[0], first.solution
    found = {best.name: best}
    if most and most > 1:
        for solution in plan.solutions(most):
            found.setdefault(solution.name, solution)
            if len(found) >= most:
                break
    others = []
    for solution in list(found.values())[1:]:
        declares = ("partials",) if solution.rounds_parts and not plan.gemm.rounds_parts else ()
        others.append(Variant(replace(first, solution=solution), solution.name, declares))
    return best.name, others


@dataclass(frozen=True)
class _Kernel:
    """One solution, launched through one plan for each thread."""

    plans: Sequence[Plan]
    solution: Solution
    rearrange: Rearrange | None

    def __call__(
        self, a: Tensor, b: Tensor, *, out: Tensor, aux: Any = None, amax: Any = None, dbias: Any = None, **given: Any
    ) -> None:
        gemm = self.plans[0].gemm
        tensors = {**given, "a": a, "b": b, "out": out, "aux": aux, "amax": amax, "dbias": dbias}
        tensors = {name: value for name, value in tensors.items() if isinstance(value, Tensor)}
        if "alpha_vector" in tensors and (gemm.alpha != 1 or gemm.scalar_format.name != "f32"):
            # The vector takes the place of alpha.
            scalar_type = getattr(torch, gemm.scalar_format.array_name)
            tensors["alpha_vector"] = tensors["alpha_vector"].to(scalar_type) * gemm.alpha
        if self.rearrange:
            tensors |= self.rearrange(gemm, tensors)
        if len(self.plans) == 1:
            self._launch(0, tensors)
        else:
            self._together(tensors)

    def _launch(self, thread: int, tensors: Mapping[str, Tensor]) -> None:
        plan = self.plans[thread]
        workspace = _workspace(tensors["a"].device, plan.workspace_bytes, thread)
        if self.solution.workspace_bytes > plan.workspace_bytes:
            workspace = workspace.new_empty(self.solution.workspace_bytes)
        if self.solution.workspace_bytes:
            workspace[: self.solution.workspace_bytes].fill_(0xFF)  # NaN in every type, and no counter's zero.
        addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        stream = torch.cuda.current_stream().cuda_stream if workspace.is_cuda else 0
        plan.run(self.solution, addresses, workspace.data_ptr(), stream)

    def _together(self, tensors: dict[str, Tensor]) -> None:
        """The threads do the same, each on its own stream. The first one's outputs are those that are checked."""
        gemm, count = self.plans[0].gemm, len(self.plans)
        written = tensors.keys() & {"out", "amax", "dbias", "aux"}
        if gemm.epilogue & {"dgelu", "drelu"}:  # There, aux is an input.
            written.discard("aux")
        own = [tensors, *(tensors | {name: _twin(tensors[name]) for name in written} for _ in range(count - 1))]
        start, device = threading.Barrier(count), tensors["a"].device
        _wait_for(device)

        def work(thread: int) -> None:
            start.wait()
            stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
            with torch.cuda.stream(stream):
                self._launch(thread, own[thread])

        try:
            with ThreadPoolExecutor(count) as pool:
                list(pool.map(work, range(count)))
        finally:
            _wait_for(device)


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def _twin(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).copy_(tensor)


@functools.cache
def _workspace(device: torch.device, size_bytes: int, thread: int) -> Tensor:
    return torch.empty(size_bytes, dtype=torch.uint8, device=device)
