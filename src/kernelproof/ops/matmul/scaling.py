"""How one operand is scaled, and the scales of its codes."""

from dataclasses import dataclass

import numpy as np

from kernelproof.numerics.formats import E4M3, E8M0, F32, Floats, Format

TILE = 128  # Rows that share a scale, in 128x128.
CLASSES = 4  # Of codes, in 128x128: a tile takes all its codes from one class, and they have one scale.
_BLOCKS = {"none": 0, "tensor": 0, "row": 0, "1x128": 128, "128x128": 128, "mx": 32, "nvfp4": 16}
MODES = tuple(_BLOCKS)


@dataclass(frozen=True, slots=True)
class Scaling:
    mode: str = "none"
    swizzle: str = "none"
    vector: bool = False  # There is also an alpha for each row.
    packed: bool = False  # The operand itself.

    @property
    def block(self) -> int:
        """Along K; 0 if a scale is for all of it."""
        return _BLOCKS[self.mode]

    @property
    def format(self) -> Format:
        return {"mx": E8M0, "nvfp4": E4M3}.get(self.mode, F32)

    @property
    def scales(self) -> bool:
        return self.mode != "none" or self.vector

    def columns(self, k: int) -> int:
        return -(-k // self.block) if self.block else 1

    def draw(self, rng: np.random.Generator, codes: int, k: int, *, whole: bool) -> Floats:
        """Codes × blocks. With `whole`, powers of two, and from 1 up if they vary along K."""
        distinct = {"none": 1, "tensor": 1, "128x128": CLASSES}.get(self.mode, codes)
        shape = distinct, self.columns(k)
        if whole or self.format is E8M0:
            values = np.ldexp(1.0, rng.integers(3, size=shape) if self.block else rng.choice([-2, -1, 1], shape))
        else:
            values = self.format.round(np.exp2(rng.uniform(-2, 1, shape)))
        if not whole and self.format is E8M0:
            values *= np.ldexp(1.0, rng.integers(-4, 1, shape))
        return values[np.arange(codes) % distinct]
