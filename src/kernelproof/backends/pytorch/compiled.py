"""`torch.compile` on a problem's whole forward call, and each of inductor's candidates for it."""

import contextlib
import importlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config

from kernelproof.backends.base import DYNAMIC
from kernelproof.backends.pytorch.eager import is_fault, kernel_of
from kernelproof.errors import SetupError, Unsupported, unknown
from kernelproof.ops.base import Op, Problem
from kernelproof.ops.torch_call import Forward, TorchCall
from kernelproof.ops.variant import Variant

_ONLY_DYNAMIC = "it passes for fixed sizes, and fails only when it is compiled with dynamic=True"
_MOST_VARIANTS = 1024  # Dynamo counts each as a recompilation of one function.
_TYPE_THAT_THE_CHIP_LACKS = re.compile(r"type (\w+) not supported in this architecture")  # As FNUZ on NVIDIA's.
_GLUE = re.compile(
    r"_?(new_)?(empty|zero|ones|full|fill|copy|clone|to|set|resize|result_type|item|local_scalar|unsafe_view)(s?(_\w*)?)"
)


class FellBack(Exception):
    """Eager PyTorch computed what the compiler was to."""


def find_compiler(name: str) -> Callable[..., Any]:
    try:
        compiler: Callable[..., Any] = torch._dynamo.lookup_backend(name)
    except torch._dynamo.exc.InvalidBackend:
        raise unknown("compiler", name, torch._dynamo.list_backends()) from None
    except Exception as error:
        raise SetupError(f"the compiler {name!r} does not load ({error}); install it again") from error
    return compiler


def _torchs_own() -> list[Callable[..., Any]]:
    """Inductor calls the vendor's library on purpose, and the others say by their names that they are eager."""
    return list(map(find_compiler, ("inductor", "cudagraphs", "eager", "aot_eager", "aot_eager_decomp_partition")))


def variant_for(compiler: Callable[..., Any], problem: Problem, on_gpu: bool, *, autotune: bool) -> Variant:
    torch._dynamo.reset()
    if not autotune:
        dynamic = Variant(_Dynamic(problem, on_gpu, compiler), DYNAMIC, sole_failure_cause=_ONLY_DYNAMIC)
        return Variant(_Compiled(problem, on_gpu, compiler), discover=lambda most: ("", [dynamic]))
    if not hasattr(importlib.import_module("torch._inductor.select_algorithm"), "add_preprocessing_fn"):
        raise SetupError(f"torch {torch.__version__} cannot list inductor's candidates; install torch 2.9.1 or later")
    first = _Candidates(problem, on_gpu, compiler)
    return Variant(first, discover=first.discover)


class _Compiled:
    """A kernel that fails unless compiled code has computed its result."""

    _has_symbolic_sizes = False

    def __init__(self, problem: Problem, on_gpu: bool, compiler: Callable[..., Any]) -> None:
        self._problem, self._on_gpu, self._compiler, self._runs = problem, on_gpu, compiler, 0
        self._call = problem.op.torch_call(problem, on_gpu)
        if isinstance(self._call, TorchCall) and self._call.inductor_refusal and compiler is find_compiler("inductor"):
            raise Unsupported(self._call.inductor_refusal)
        self._kernel = kernel_of(problem, self._call, on_gpu, self._compile)
        self._is_foreign = compiler not in _torchs_own()

    def __call__(self, *operands: Any, grad: Any = None, **keywords: Any) -> object:
        before = self._runs
        try:
            with (
                torch._dynamo.config.patch(
                    suppress_errors=False, recompile_limit=_MOST_VARIANTS, accumulated_recompile_limit=_MOST_VARIANTS
                ),
                # On the second call, since the first also runs the graph to trace it.
                torch.autograd.profiler.profile(enabled=self._is_foreign and before == 1) as profile,
            ):
                found = self._kernel(*operands, grad=grad, **keywords)
        except Exception as error:
            if lacking := _TYPE_THAT_THE_CHIP_LACKS.search(str(error)):
                raise Unsupported(f"Triton has no type {lacking[1]} for this chip") from error
            # What eager refuses too is no fault of the compiler's.
            with contextlib.suppress(RuntimeError):
                kernel_of(self._problem, self._call, self._on_gpu)(*operands, grad=grad, **keywords)
            raise
        if self._runs == before:
            raise FellBack("no compiled code ran; unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE")
        for event in () if profile is None else profile.function_events:
            if _must_be_compiled(event.name, self._problem.op):
                raise Unsupported(f"the compiler leaves {event.name} to eager PyTorch")
        return found

    def _compile(self, forward: Forward) -> Forward:
        def compiler(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
            compiled = self._compiler(graph, examples)

            def counted(*arguments: Any) -> Any:
                self._runs += 1
                return compiled(*arguments)

            return counted

        return torch.compile(forward, backend=compiler, fullgraph=True, dynamic=self._has_symbolic_sizes)


class _Dynamic(_Compiled):
    """Sizes and scalars are symbols. A compiler from outside PyTorch need not take those, and shows that by raising."""

    _has_symbolic_sizes = True
    _has_worked = False

    def __call__(self, *operands: Any, grad: Any = None, **keywords: Any) -> object:
        try:
            found = super().__call__(*operands, grad=grad, **keywords)
        except Exception as error:
            if self._is_foreign and not self._has_worked and not is_fault(error):
                raise Unsupported("the compiler does not support dynamic shapes") from error
            raise
        self._has_worked = True
        return found


class _Candidates(_Compiled):
    """Nothing is timed: each choice takes its first candidate, unless a variant says otherwise."""

    def __init__(self, problem: Problem, on_gpu: bool, compiler: Callable[..., Any], chosen: str = "") -> None:
        super().__init__(problem, on_gpu, compiler)
        self._chosen = chosen
        self._offered: list[list[str]] = []

    def __call__(self, *operands: Any, grad: Any = None, **keywords: Any) -> object:
        try:
            with self._choosing():
                found = super().__call__(*operands, grad=grad, **keywords)
        except Exception as error:
            if "out of resource" in str(error):  # The autotuner would drop it.
                raise Unsupported("this candidate needs more shared memory than the chip has") from error
            raise
        if self._chosen and not any(self._chosen in names for names in self._offered):
            raise FellBack(f"inductor did not offer {self._chosen} again")
        return found

    def discover(self, most: int | None) -> tuple[str, list[Variant]]:
        names = dict.fromkeys(name for offered in self._offered for name in offered[1:])
        others = [Variant(_Candidates(self._problem, self._on_gpu, self._compiler, name), name) for name in names]
        return " + ".join(dict.fromkeys(offered[0] for offered in self._offered)), others

    @contextlib.contextmanager
    def _choosing(self) -> Iterator[None]:
        from torch._inductor.select_algorithm import add_preprocessing_fn, clear_preprocessing_fns

        def choose(choices: list[Any]) -> list[Any]:
            if not (named := {_name(choice): choice for choice in choices}):
                return choices
            self._offered.append(list(named))
            return [named.get(self._chosen, choices[0])]

        add_preprocessing_fn(choose)
        try:
            # A cached graph would be compiled with no choice made.
            with (
                torch._inductor.config.patch(max_autotune=True, fx_graph_cache=False),
                torch._functorch.config.patch(enable_autograd_cache=False),
            ):
                yield
        finally:
            clear_preprocessing_fns()


def _must_be_compiled(event: str, op: Op) -> bool:
    if op.main_operators:
        return bool(re.fullmatch(f"aten::_?({op.main_operators})", event))
    return _computes(event)


def _computes(event: str) -> bool:
    """Whether it is one of torch's operators, and does more than to allocate, copy or view."""
    if not event.startswith("aten::") or _GLUE.fullmatch(name := event.removeprefix("aten::")):
        return False
    operator = getattr(torch.ops.aten, name)
    return not any(getattr(operator, overload).is_view for overload in operator.overloads())


def _name(choice: Any) -> str:
    """A candidate's name, without the serial number, which differs between compilations."""
    settings = (choice.description or "").replace(" ", "").replace("'", "").replace('"', "")
    return str(choice.name).rstrip("_0123456789") + (f"({settings})" if settings else "")
