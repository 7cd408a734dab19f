"""How an operation is computed with torch's own functions. The torch backends run it, compile it, or print it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from kernelproof.numerics.dot_products import Arithmetic
from kernelproof.numerics.formats import F16
from kernelproof.ops.base import Kernel

Tensors = Mapping[str, Tensor]
Forward = Callable[[Tensors], dict[str, Tensor]]


@dataclass(frozen=True)
class Allowed:
    """The cheaper arithmetic that torch's global switches may choose for a problem."""

    tf32: bool = False
    narrow_partials: bool = False  # Parts of a sum may be rounded to the output's type.
    f16_accumulation: bool = False
    flushing_bf16: bool = True  # The CPU's bf16 dot instructions, which always flush subnormals.

    @classmethod
    def by(cls, arithmetic: Arithmetic) -> "Allowed":
        narrow_partials = arithmetic.partials.precision <= arithmetic.out.precision
        return cls(arithmetic.tf32, narrow_partials, f16_accumulation=arithmetic.acc is arithmetic.out is F16)


@dataclass(frozen=True)
class Quoted:
    """A `Forward` whose source a script quotes, since it reads shapes or passes functions, and so cannot be recorded.

    The function takes the tensors, and the settings by keyword. Of its module's names it may use only `torch`.
    """

    function: Callable[..., dict[str, Tensor]]
    settings: Mapping[str, object]

    def __call__(self, tensors: Tensors) -> dict[str, Tensor]:
        return self.function(tensors, **self.settings)


@dataclass(frozen=True)
class TorchCall:
    """The forward call for one problem. Autograd supplies the backward one."""

    forward: Forward
    allowed: Allowed = field(default_factory=Allowed)
    writes_out: bool = False  # If its tensors include `out`, it writes there.
    checks_arguments: bool = False  # Its function takes few layouts and types, and raises for the others.
    epilogue_file: str = ""  # What is raised there comes after that function, and so is no check of its arguments.
    chooses_attention: bool = False  # Each implementation of `scaled_dot_product_attention` is a variant.
    refusals: Mapping[str, str] = field(default_factory=dict)  # For such implementations, why not to try them.
    inductor_refusal: str = ""  # Why inductor is known to have no code for this call.


@dataclass(frozen=True)
class OwnKernel:
    """Stands for a `TorchCall` where the problem has a calling convention of its own."""

    function: Callable[..., object]  # What a compiler is given.
    as_kernel: Callable[[Callable[..., object]], Kernel]  # Makes a kernel of that function, compiled or not.
    allowed: Allowed
