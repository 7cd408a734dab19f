"""A kernel that is one of several: an autotune config, one of a library's implementations, or one of its solutions."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from kernelproof.ops.base import Kernel


@dataclass(frozen=True)
class Variant:
    """A kernel, and what a check must know to call it. All variants of a problem have the first one's signature."""

    kernel: Kernel
    name: str = ""
    declares: tuple[str, ...] = ()  # The cheaper arithmetic that it is allowed, beyond the problem's.
    # A context for the whole of a call, with its way back through autograd.
    around: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    # If set, it is the first variant used in another way. It counts only if it fails alone, with this as the cause.
    sole_failure_cause: str = ""
    # To be asked after a call: the name of what ran, and the other variants. It is told how many are needed at most,
    # where None asks for the usual ones.
    discover: Callable[[int | None], tuple[str, Iterable["Variant"]]] | None = None

    def within(self, context_for: Callable[["Variant"], contextlib.AbstractContextManager[object]]) -> "Variant":
        """The same with a further context around each call, as have the other variants that it discovers."""

        @contextlib.contextmanager
        def around() -> Iterator[None]:
            with context_for(self), self.around():
                yield

        def discover(most: int | None) -> tuple[str, Iterator[Variant]]:
            assert self.discover is not None
            name, others = self.discover(most)
            return name, (each.within(context_for) for each in others)

        return replace(self, around=around, discover=discover if self.discover else None)
