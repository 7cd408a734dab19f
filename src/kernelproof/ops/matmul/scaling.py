"""How one operand of a matmul is scaled."""

from typing import NamedTuple

from kernelproof.numerics.formats import E4M3, E8M0, F32, Format

TILE = 128  # Rows that share a scale, in 128x128.
CLASSES = 4  # Of codes, in 128x128: a tile takes all its codes from one class, and they have one scale.
_BLOCKS = {"none": 0, "tensor": 0, "row": 0, "1x128": 128, "128x128": 128, "mx": 32, "nvfp4": 16}
MODES = tuple(_BLOCKS)


class Scaling(NamedTuple):
    """The scales of A or of B, and how that operand is stored."""

    mode: str = "none"
    swizzle: str = "none"
    vector: bool = False  # There is also an alpha for each row.
    packed: bool = False  # The operand itself.
    sparse: str = "none"  # Which of the two operands is pruned to 2:4: a, b or none.

    @property
    def block(self) -> int:
        """How many terms along K share a scale; 0 if all do."""
        return _BLOCKS[self.mode]

    @property
    def format(self) -> Format:
        return {"mx": E8M0, "nvfp4": E4M3}.get(self.mode, F32)

    @property
    def scales(self) -> bool:
        return self.mode != "none" or self.vector

    @property
    def is_per_code(self) -> bool:
        """Whether each row of A, or column of B, has scales of its own."""
        return self.mode not in ("none", "tensor", "128x128")

    def columns(self, k: int) -> int:
        return -(-k // self.block) if self.block else 1


UNSCALED = Scaling()
