"""`torch.compile` on a problem's whole forward call, and each of inductor's candidates for it."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config

from kernelproof.backends.base import Kernel
from kernelproof.backends.pytorch.eager import forward_for, plain_kernel
from kernelproof.backends.pytorch.layers import Forward
from kernelproof.errors import SetupError, Unsupported, unknown
from kernelproof.ops.base import Problem

_MOST_VARIANTS = 1024  # Dynamo counts each as a recompilation of one function.
_EAGER = re.compile(r"aten::_?(\w*mm(_\w+)?|matmul|convolution\w*|\w*attention\w*|\w*(layer|group|batch|rms)_norm\w*)")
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


def kernel_for(compiler: Callable[..., Any], problem: Problem, on_gpu: bool, *, autotune: bool) -> Kernel:
    if not problem.is_defined:
        forward_for(problem, on_gpu=on_gpu)  # It may refuse.
    torch._dynamo.reset()
    return _Candidates(problem, compiler) if autotune else _Compiled(problem, compiler)


class _Compiled:
    def __init__(self, problem: Problem, compiler: Callable[..., Any]) -> None:
        self._problem, self._compiler, self._runs = problem, compiler, 0
        self._kernel = plain_kernel(problem, self._compile)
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
        except Exception:
            # What eager refuses too is no fault of the compiler's.
            with contextlib.suppress(RuntimeError):
                plain_kernel(self._problem)(*operands, grad=grad, **keywords)
            raise
        if self._runs == before:
            raise FellBack("no compiled code ran; unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE")
        for event in () if profile is None else profile.function_events:
            if _computes(event.name) if self._problem.is_defined else _EAGER.fullmatch(event.name):
                raise Unsupported(f"the compiler leaves {event.name} to eager PyTorch")
        return found

    def _compile(self, forward: Forward) -> Forward:
        def compiler(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
            compiled = self._compiler(graph, examples)

            def counted(*arguments: Any) -> Any:
                self._runs += 1
                return compiled(*arguments)

            return counted

        return torch.compile(forward, backend=compiler, fullgraph=True, dynamic=False)


class _Candidates(_Compiled):
    """Nothing is timed: each choice takes its first candidate, unless a variant says otherwise."""

    def __init__(self, problem: Problem, compiler: Callable[..., Any], chosen: str = "") -> None:
        super().__init__(problem, compiler)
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

    def variants(self, most: int | None) -> tuple[str, Mapping[str, Kernel]]:
        others = {
            name: _Candidates(self._problem, self._compiler, name) for names in self._offered for name in names[1:]
        }
        return " + ".join(dict.fromkeys(names[0] for names in self._offered)), others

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


def _computes(event: str) -> bool:
    """Whether it is one of torch's operators, and does more than to allocate, copy or view."""
    if not event.startswith("aten::") or _GLUE.fullmatch(name := event.removeprefix("aten::")):
        return False
    operator = getattr(torch.ops.aten, name)
    return not any(getattr(operator, overload).is_view for overload in operator.overloads())


def _name(choice: Any) -> str:
    """Without the serial number, which differs between compilations."""
    settings = (choice.description or "").replace(" ", "").replace("'", "").replace('"', "")
    return str(choice.name).rstrip("_0123456789") + (f"({settings})" if settings else "")
