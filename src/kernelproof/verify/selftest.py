"""`kernelproof selftest`: show that planted faults are caught and correct kernels pass, beside the usual rules."""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from rich import box
from rich.table import Table
from rich.text import Text

from kernelproof.ops import all_operations, parse_problem
from kernelproof.ops.base import Kernel
from kernelproof.ops.mutation import Mutant
from kernelproof.ops.variant import Variant
from kernelproof.verify.check import check
from kernelproof.verify.peers import PEERS, numpy_kernel, peers_accept
from kernelproof.verify.verdict import Verdict

OURS = "kernelproof"


class Call(enum.StrEnum):
    """What a judge made of a kernel."""

    CAUGHT = "caught"
    MISSED = "MISSED"
    NOISE = "noise"  # It rejects the faulty kernel, but the correct one too.
    PASSES = "passes"
    REJECTS = "REJECTS"

    @property
    def is_right(self) -> bool:
        return self in (Call.CAUGHT, Call.PASSES)


@dataclass(frozen=True, slots=True)
class Row:
    fault: str  # Empty for a correct kernel.
    what: str
    problem: str
    verdicts: dict[str, Call]
    diagnosis: str


def selftest(seed: int) -> Iterator[Row]:
    # Some kernels keep state between calls, so the peers get mutants of their own.
    for ours, theirs in zip(all_mutants(), all_mutants(), strict=True):
        with np.errstate(all="ignore"):
            verdict, accepted = _judge(ours, theirs.kernel, seed)
            if ours.fault:
                control = numpy_kernel(parse_problem(ours.problem))
                _, fair = _judge(replace(ours, kernel=control, repeat=1), control, seed)
                calls = {
                    name: Call.MISSED if yes else Call.CAUGHT if fair[name] else Call.NOISE
                    for name, yes in accepted.items()
                }
            else:
                calls = {name: Call.PASSES if yes else Call.REJECTS for name, yes in accepted.items()}
        yield Row(
            ours.fault, ours.what, verdict.problem, calls, "" if verdict.passed else verdict.cause or verdict.reason
        )


def _judge(mutant: Mutant, for_peers: Kernel | Variant, seed: int) -> tuple[Verdict, dict[str, bool]]:
    problem = parse_problem(mutant.problem)
    verdict = check(mutant.kernel, mutant.problem, repeat=mutant.repeat, seed=seed)
    for_peers = for_peers.kernel if isinstance(for_peers, Variant) else for_peers
    return verdict, {OURS: verdict.passed} | peers_accept(for_peers, problem, mutant.repeat, seed)


def all_mutants() -> list[Mutant]:
    """New mutants of every operation: first those with a fault, and then the controls."""
    sources = dict.fromkeys(op.mutants for op in all_operations() if op.mutants)
    return sorted((mutant for source in sources for mutant in source()), key=lambda mutant: not mutant.fault)


def tables(rows: Sequence[Row]) -> Iterator[Table]:
    for title, total in (("Planted fault", Call.CAUGHT), ("Correct kernel", Call.PASSES)):
        chosen = [row for row in rows if bool(row.fault) == (total is Call.CAUGHT)]
        table = Table(box=box.SIMPLE, show_footer=True, pad_edge=False, collapse_padding=True, caption_justify="left")
        table.add_column(title, total)
        for judge in (OURS, *PEERS):
            table.add_column(judge, f"{sum(row.verdicts[judge].is_right for row in chosen)} of {len(chosen)}")
        for row in chosen:
            cells = [Text(call, "green" if call.is_right else "red") for call in row.verdicts.values()]
            table.add_row(f"{row.fault:4}{row.what}" if row.fault else row.what, *cells)
        if any(Call.NOISE in row.verdicts.values() for row in chosen):
            table.caption = f" {Call.NOISE}: the rule rejects a correct kernel on the same problem too."
        yield table
