"""kernelproof shows that the right kernels, built for the right chip, give the right numbers."""

from typing import TYPE_CHECKING

from kernelproof.errors import InputError, KernelproofError, SetupError, Unsupported, import_needing

if TYPE_CHECKING:
    from kernelproof.ops.defined.problem import define
    from kernelproof.plan.inputs import problems
    from kernelproof.verify.check import assert_correct, check
    from kernelproof.verify.matches import assert_matches
    from kernelproof.verify.own_data import assert_matmul
    from kernelproof.verify.verdict import Verdict

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "KernelproofError",
    "SetupError",
    "Unsupported",
    "Verdict",
    "assert_correct",
    "assert_matches",
    "assert_matmul",
    "check",
    "define",
    "problems",
]

# These need NumPy, which `kernelproof --help` should not wait for.
_LAZY = {
    "Verdict": "verify.verdict",
    "assert_correct": "verify.check",
    "assert_matches": "verify.matches",
    "assert_matmul": "verify.own_data",
    "check": "verify.check",
    "define": "ops.defined.problem",
    "problems": "plan.inputs",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_needing(f"{__name__}.{_LAZY[name]}", f"{__name__}.{name}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
