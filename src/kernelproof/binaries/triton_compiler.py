"""Compile a Triton kernel ahead of time. Triton's own cache is keyed on the kernel, what it calls, and the compiler."""

import ast
import contextlib
import inspect
import os
import re
import runpy
import sys
import sysconfig
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelproof.binaries.compilers import Compiled, CompileError
from kernelproof.binaries.recipe import Recipe
from kernelproof.errors import Unsupported, unknown
from kernelproof.targets.chip import Chip


def compile_kernel(recipe: Recipe, chip: Chip, cache: Path | None) -> Compiled:
    os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it on import.
    import triton
    from triton.backends.compiler import GPUTarget

    if ":" in recipe.target or recipe.target.endswith("-generic"):
        raise Unsupported(f"Triton builds for a chip's plain name, and not for {recipe.target}")
    is_amd, hits = chip.vendor == "amd", []
    target = GPUTarget("hip", chip.name, chip.wave or 32) if is_amd else GPUTarget("cuda", int(chip.name[3:]), 32)
    triton.knobs.compilation.listener = lambda cache_hit, **others: hits.append(cache_hit)
    with tempfile.TemporaryDirectory() as empty, _own_imports(Path(recipe.source).absolute().parent):
        os.environ["TRITON_CACHE_DIR"] = str(cache / "triton") if cache else empty
        try:
            source, options = _source(recipe)
            known = vars(triton.compiler.make_backend(target).parse_options({}))
            for name in options.keys() - known.keys():  # Triton would pass over it.
                raise CompileError(f"error: {unknown('option', name, known)}")
            kernel = triton.compile(source, target=target, options=options)
            return Compiled(
                kernel.asm["hsaco" if is_amd else "cubin"], kernel.asm["amdgcn" if is_amd else "ptx"], all(hits)
            )
        except CompileError:
            raise
        except (Exception, SystemExit) as error:
            words = str(error).strip().splitlines() or [""]
            raise CompileError(f"error: {type(error).__name__}: {words[-1]}\n{traceback.format_exc(-2)}") from error


@contextlib.contextmanager
def _own_imports(folder: Path) -> Iterator[None]:
    """The next source may have other modules of the same names beside it."""
    path, modules = list(sys.path), set(sys.modules)
    installed = [Path(sysconfig.get_path(each)) for each in ("stdlib", "purelib", "platlib")]
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path[:] = path
        for name in set(sys.modules) - modules:
            file = inspect.getattr_static(sys.modules[name], "__file__", None)
            if isinstance(file, str) and not any(map(Path(file).is_relative_to, installed)) and "-packages" not in file:
                del sys.modules[name]


def _source(recipe: Recipe) -> tuple[Any, dict[str, Any]]:
    """Arguments are types and constants by position, as in `scale(*fp16, i32, 64, num_warps=8)`."""
    from triton.compiler import ASTSource
    from triton.runtime import JITFunction

    name, _, rest = recipe.kernel.partition("(")
    kernels: dict[str, Any] = {}
    for key, value in runpy.run_path(str(Path(recipe.source).absolute())).items():
        while (
            not isinstance(value, JITFunction) and type(value).__module__.startswith("triton") and hasattr(value, "fn")
        ):
            value = value.fn  # Under @triton.autotune or @triton.heuristics.
        kernels |= {key: value} if isinstance(value, JITFunction) else {}
    if name not in kernels:
        raise CompileError(f"error: {unknown('kernel', name, kernels or ['(it defines none)'])}")
    words, function = list(filter(None, rest.removesuffix(")").split(","))), kernels[name]
    options = {key: _constant(value) for key, _, value in (word.partition("=") for word in words if "=" in word)}
    given = [word for word in words if "=" not in word]
    if len(given) != len(function.params):
        raise CompileError(f"error: {name} takes {', '.join(function.arg_names)}; give a type or a constant for each")
    signature, constants, attributes = {}, {}, dict[tuple[int], Any]()
    for number, (parameter, word) in enumerate(zip(function.params, given, strict=True)):
        kind, _, multiple = word.partition(":")
        if parameter.is_constexpr or not re.fullmatch(r"\*?k?(b?fp?|[iu])\d\w*", kind):
            signature[parameter.name], constants[parameter.name] = "constexpr", _constant(word)
        else:
            signature[parameter.name] = kind
            attributes |= {(number,): [["tt.divisibility", int(multiple)]]} if multiple else {}
    return ASTSource(function, signature, constants, attributes), options


def _constant(word: str) -> object:
    try:
        return ast.literal_eval(word)
    except (ValueError, SyntaxError):
        raise CompileError(
            f"error: {word[:80]} is neither a type, such as *fp16 or i32, nor a constant; give one"
        ) from None
