"""How far each variant of a kernel has come through the calls of a check."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from kernelproof.errors import Unsupported, unknown
from kernelproof.ops.evidence import Cause
from kernelproof.ops.variant import Variant
from kernelproof.verify.causes import STALE
from kernelproof.verify.failure import INTERMITTENT, Failure
from kernelproof.verify.options import Options
from kernelproof.verify.stress_plan import StressPlan


@dataclass
class VariantState:
    """One variant, and what its calls have shown so far."""

    variant: Variant
    failure: Failure | None = None
    refusal: str = ""  # Why it does not support the problem.
    can_be_called: bool = True  # It has neither refused nor raised.
    is_finished: bool = False  # It has had every call.
    repeats: list[bool] = field(default_factory=list)  # For each call of the repeated pass, whether it failed.
    stress: StressPlan = field(default_factory=StressPlan)

    def is_due(self, *, in_repeated_pass: bool) -> bool:
        """After a failure, a variant is called only to learn its rate."""
        return self.can_be_called and (self.failure is None or in_repeated_pass)

    def final_failure(self) -> Failure:
        assert self.failure is not None
        failure = replace(
            self.failure, variant=self.variant.name, repeats=tuple(self.repeats) if self.can_be_called else ()
        )
        if self.variant.sole_failure_cause:
            failure = replace(failure, causes=(Cause(self.variant.name, self.variant.sole_failure_cause),))
        sometimes = any(failure.repeats) and not all(failure.repeats)
        is_explained = (
            failure.needs or failure.is_intermittent or any(each.name == STALE.name for each in failure.causes)
        )
        if sometimes and not is_explained:
            failure = replace(
                failure, causes=(Cause.named(INTERMITTENT, ", or dependent on the data"), *failure.causes)
            )
        return failure


class Variants:
    """The variants of one kernel. Only the first is known until it has been called."""

    def __init__(self, first: Variant, options: Options) -> None:
        self.states = [VariantState(first)]
        self._options, self._is_discovered = options, False

    def due(self, declares: tuple[str, ...], *, in_repeated_pass: bool) -> Iterator[VariantState]:
        """The variants with this arithmetic that are to get the next sample."""
        first = None
        if not self._is_discovered:
            first = self.states[0]
            yield first
            self.discover(self._options.most_variants)
        for state in self.states:
            if (
                state is not first
                and state.variant.declares == declares
                and state.is_due(in_repeated_pass=in_repeated_pass)
            ):
                yield state

    def discover(self, most: int | None) -> None:
        if self._is_discovered:
            return
        self._is_discovered, first, only = True, self.states[0], self._options.variant
        if (discover := first.variant.discover) is not None:
            if only and discover(1)[0] == only:  # Listing the others may take seconds.
                most = 1
            name, others = discover(most)
            first.variant = replace(first.variant, name=name)
            self.states += map(VariantState, itertools.islice(others, most and most - 1))
        if not only:
            return
        if wanted := [state for state in self.states if state.variant.name == only]:
            self.states = wanted
        elif first.can_be_called or first.refusal:
            names = [state.variant.name for state in self.states]
            raise Unsupported(str(unknown("variant", only, filter(None, names))) if names[1:] else "it has no variants")

    @property
    def has_failed(self) -> bool:
        return any(state.failure and not state.variant.sole_failure_cause for state in self.states)

    @property
    def counted(self) -> list[VariantState]:
        """The variants that a verdict speaks of."""
        first, *others = self.states
        return [
            first,
            *(
                state
                for state in others
                if not state.variant.sole_failure_cause or (state.failure and not first.failure)
            ),
        ]


def advancing(first: Variant, advance: Callable[[str], None] | None) -> Variant:
    """The same variant and its others, but `advance` is given the name of each one that the calls go on to."""
    if advance is None or (discover := first.discover) is None:
        return first
    first_name = first.name  # It may be known only after the first call.
    latest: str | None = None

    def naming(most: int | None) -> tuple[str, Iterable[Variant]]:
        nonlocal first_name
        first_name, others = discover(most)
        return first_name, others

    @contextlib.contextmanager
    def noting(variant: Variant) -> Iterator[None]:
        nonlocal latest
        if (name := variant.name or first_name) != latest:
            latest = name
            advance(name)
        yield

    return replace(first, discover=naming).within(noting)
