"""Put what a check found into words. Nothing decides anything on these texts."""

import re
from collections.abc import Iterable, Sequence

from kernelproof.numerics.spread import TrendKind
from kernelproof.ops.base import Pass, Problem
from kernelproof.ops.sample import NO_SPECIAL_VALUES, Call, LeftOut
from kernelproof.verify import places
from kernelproof.verify.causes import percent
from kernelproof.verify.failure import Failure, IllegalWrite, JointError
from kernelproof.verify.mismatches import Mismatches

_MOST_VARIANTS = 4  # That a verdict lists: of the right ones, and of a tuner's wrong configs.
_SETTING = re.compile(r"\w+=[^,()\s]+")
_MOST_REPEATS = 20


def pass_reason(
    problem: Problem, calls: Sequence[Call], left_out: Iterable[LeftOut], requirements: Sequence[str]
) -> str:
    made = {call.kind for call in calls}
    if any(each.what == NO_SPECIAL_VALUES for each in left_out):
        made.discard(Pass.SPECIAL)
    kinds = [kind.value for kind in Pass if kind in made]
    how = "right"
    if problem.op.has_torch_reference:
        how, kinds = "within an estimated bound", ["ordinary" if kind == Pass.ACCURACY else kind for kind in kinds]
    size = sum(spec.size for spec in problem.outputs)
    when = f"each of {len(calls)} calls" if len(calls) > 1 else "one call"
    also = f"; it also meets {_in_words(requirements)}" if requirements else ""
    return f"all {size:,} values are {how} in {when}: {_in_words(kinds)} values{also}"


def pass_note(unguarded: Sequence[str], left_out: Sequence[LeftOut], slow_path: str) -> str | None:
    notes = []
    if unguarded:
        notes.append(
            f"the kernel takes no `{unguarded[0]}`, so the output had no guard bands and could have any layout"
        )
    if left_out:
        by_reason: dict[str, list[str]] = {}
        for each in left_out:
            by_reason.setdefault(each.reason, []).append(each.what)
        notes.append("left out: " + "; ".join(f"{_in_words(kinds)} ({reason})" for reason, kinds in by_reason.items()))
    if slow_path:
        notes.append(slow_path_note(slow_path))
    return "; ".join(notes) or None


def slow_path_note(why: str) -> str:
    return f"this check took the slow path: {why}"


def inconclusive(problem: Problem, output: str) -> str:
    way_out = "give scalars that keep the results in range, or remove a declaration that widens the bound"
    if problem.op.has_torch_reference:
        way_out = "keep the inputs where the reference is accurate, or let it compute in f32"
    return f"inconclusive: zeros or a negated {'result' if output == 'out' else output} would pass; {way_out}"


def failure_reason(failure: Failure, failed_variants: int = 1) -> str:
    """One line on what happened, with the variant and the rate."""
    reason = own_reason(failure)
    if any(failure.repeats) and len(failure.repeats) > 1:
        failed, runs = sum(failure.repeats), len(failure.repeats)
        reason += f"; it fails in {failed} of {runs} runs ({failed / runs:.0%})"
    if not failure.variant:
        return reason
    others = f" and {failed_variants - 1} more" if failed_variants > 1 else ""
    return f"with {failure.variant}{others}, {reason}"


def own_reason(failure: Failure) -> str:
    if failure.mismatches is not None:
        reason = how_many(failure.mismatches)
    elif failure.joint_error is not None:
        reason = wrong_together(failure.joint_error)
    else:
        return illegal_write(failure.illegal_writes[0]) if failure.illegal_writes else failure.message
    if failure.call is not None:
        reason += f" in the {failure.call.kind} pass"
        if failure.call.distribution:
            reason += f" ({failure.call.distribution})"
    return reason


def cause(failure: Failure) -> str | None:
    return "; ".join(each.text for each in failure.causes) or None


def details(failure: Failure) -> list[tuple[str, str]]:
    """The labelled parts of a diagnosis that follow its cause."""
    parts, writes = [("trace", failure.trace)], failure.illegal_writes
    if failure.mismatches is None:
        writes = writes[1:]  # The first is the reason.
    else:
        parts += places.describe(failure.mismatches)
    if failure.joint_error is not None:
        parts.append(("errors", _beyond_allowance(failure.joint_error)))
    if failure.also_wrong:
        parts.append(("also", f"wrong values in {', '.join(failure.also_wrong)}"))
    parts += [("guards", illegal_write(write)) for write in writes]
    if any(failure.repeats) and not all(failure.repeats):
        numbers = [str(number) for number, failed in enumerate(failure.repeats, 1) if failed]
        parts.append(
            ("repeats", ", ".join(numbers if len(numbers) <= _MOST_REPEATS else [*numbers[:_MOST_REPEATS], "..."]))
        )
    return parts


def variant_lines(failures: Sequence[Failure], right: Sequence[str]) -> str:
    wrong = [failure.variant for failure in failures if failure.variant]
    lines = []
    for word, names in (("wrong", wrong), ("right", [name for name in right if name])):
        # A library's solutions have nothing in common to go by, so its maintainers need every wrong one.
        most = len(names) if names is wrong and not all("(" in name for name in names) else _MOST_VARIANTS
        lines += [f"{word}: {name}" for name in names[:most]]
        if len(names) > most:
            shared = _telling_settings(wrong, right) if names is wrong else ""
            lines.append(f"{word}: and {len(names) - most:,} more{shared}")
    return "\n".join(lines)


def _telling_settings(wrong: Sequence[str], right: Sequence[str]) -> str:
    """The settings that all wrong variants have, and no right one."""
    shared = set.intersection(*(set(_SETTING.findall(name)) for name in wrong))
    telling = shared.difference(*(_SETTING.findall(name) for name in right))
    return f"; all of them, and no right one, have {', '.join(sorted(telling))}" if right and telling else ""


def how_many(found: Mismatches) -> str:
    size, of = found.output.size, "" if found.output.name == "out" else f" of {found.output.name}"
    if found.count == size:
        return f"the only value{of} is wrong" if size == 1 else f"all {size:,} values{of} are wrong"
    share = 100 * found.count / size
    percent = f" ({min(share, 99.9):.3g}%)" if share >= 0.01 else ""
    return f"{found.count:,} of {size:,} values{of} {'is' if found.count == 1 else 'are'} wrong{percent}"


def wrong_together(found: JointError) -> str:
    trend, of = found.trend, "" if found.output.name == "out" else f" of {found.output.name}"
    if trend.kind is TrendKind.SCALE:
        how = f"are {percent(trend.size)} too {'large' if trend.size > 0 else 'small'} on average"
    elif trend.kind is TrendKind.OFFSET:
        how = f"are too {'high' if trend.size > 0 else 'low'} by {abs(trend.size):.3g} on average"
    else:
        how = f"scatter {trend.size:.1f} times as widely as rounding explains"
    return f"each value{of} is within its bound, but together they {how}"


def _beyond_allowance(found: JointError) -> str:
    return f"over {found.trend.values:,} distinct values, that is {found.trend.severity:.1f} times what chance may give"


def illegal_write(write: IllegalWrite) -> str:
    name, span, damage = write.spec.name, write.spec.span, write.damage
    if damage is None:
        return f"the kernel changed its input {name}"
    if damage.first < 0:
        place = f"{-damage.first:,} before its start"
    elif damage.first == span:
        place = "just past its end"
    elif damage.first > span:
        place = f"{damage.first - span + 1:,} past its end"
    else:
        place = f"in its padding, at offset {damage.first:,}"
    elements = "1 element" if damage.count == 1 else f"{damage.count:,} elements"
    return f"the kernel wrote out of bounds: {elements} around {name}, the first {place}"


def _in_words(names: Sequence[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last
