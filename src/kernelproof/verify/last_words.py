"""Say which variant is being called, in case the call ends the process, as a memory fault on an AMD GPU does."""

import contextlib
from collections.abc import Callable, Iterator

from kernelproof.ops.variant import Variant


class LastWords:
    """Joins the variant's name to what a check announces that a death would mean."""

    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        self._cause, self._variant = "", ""

    def announce(self, cause: str) -> None:
        self._cause = cause
        last_call = self._variant and f"the last call was with {self._variant}"
        self._announce("; ".join(filter(None, (last_call, cause))))

    def watching(self, variant: Variant) -> Variant:
        """The same variant, whose calls are announced, as are those of the others that it discovers."""
        return variant.within(self._announcing)

    @contextlib.contextmanager
    def _announcing(self, variant: Variant) -> Iterator[None]:
        if variant.name != self._variant:
            self._variant = variant.name
            self.announce(self._cause)
        yield
