"""`kernelproof list`, `coverage` and `lint`: what would run where, with nothing run."""

import itertools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from kernelproof.cli.options import ChipFiles, Includes, Inputs, Json, Keyword, RuleBackend, Rules, Targets, Versions
from kernelproof.errors import ExitCode, InputError


def list_cases(
    inputs: Inputs = None,
    includes: Includes = None,
    target: Annotated[str | None, Option(metavar="NAME", help="Keep only the cases that exist on this chip.")] = None,
    keyword: Keyword = None,
    explain: Annotated[
        str | None,
        Option(metavar="ID", help="Show on which chips this case runs, and why. A part of the id is enough."),
    ] = None,
    rules: Rules = None,
    backend: RuleBackend = None,
    versions: Versions = None,
    chips: ChipFiles = None,
    as_json: Json = False,
) -> None:
    """Print the kernel cases that `run` would check, one on each line.

    See docs/guides/coverage.md.
    """
    from kernelproof.plan import listing
    from kernelproof.plan.setting import Setting
    from kernelproof.report.escaping import json_line
    from kernelproof.runner.suites import select_cases

    setting = Setting(chips or [], rules or [], versions or [])
    if rules and not (target or explain):
        raise InputError("--rules needs to know which chip to apply the rules to; add --target NAME")
    if explain and as_json:
        raise InputError("--explain has no JSON output; to get one case as JSON, use -k ID instead")
    chip = None if target is None else setting.chips.target(target)
    if inputs and all(map(listing.holds_categories, inputs)):
        found = listing.categories_in(inputs, chip, keyword)
        _print(json_line(each) if as_json else f"{each['id']}  # {each['filter']}" for each in found)
        return
    cases = select_cases(inputs or [], includes or [], keyword)
    if explain:
        _print(listing.explain(explain, cases, [chip] if chip else setting.chips.targets([]), setting, backend))
        return
    listed = listing.on_target(cases, chip, setting, backend)
    if not keyword:
        setting.report_unused_rules()
    _print(json_line(listing.as_object(*each)) if as_json else listing.as_line(*each) for each in listed)


def coverage(
    inputs: Inputs = None,
    includes: Includes = None,
    targets: Targets = None,
    against: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Keep only the cases that run on this chip, and do not run on at least one of the targets.",
        ),
    ] = None,
    library: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            help="Also check that this built library has a kernel for each case. This may run the library's code.",
        ),
    ] = None,
    compute_units: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            max=4096,
            help="With --library: the number of compute units that hipBLASLt's heuristic is told that each chip has.",
        ),
    ] = None,
    each_case: Annotated[
        bool, Option("--each-case", help="Print a row for each case, and not for each test entry.")
    ] = False,
    keyword: Keyword = None,
    rules: Rules = None,
    backend: RuleBackend = None,
    versions: Versions = None,
    chips: ChipFiles = None,
    as_json: Json = False,
) -> None:
    """Show how many cases of each test entry run on each chip, and why the other cases do not.

    See docs/guides/coverage.md.
    """
    from kernelproof.errors import note
    from kernelproof.plan import coverage as work
    from kernelproof.plan.setting import Setting
    from kernelproof.plan.shipped import Shipped
    from kernelproof.report.escaping import json_line
    from kernelproof.runner.suites import select_cases

    if compute_units and not library:
        raise InputError("--compute-units is for a library's heuristic; add --library PREFIX, or leave it out")
    setting = Setting(chips or [], rules or [], versions or [])
    columns, model = setting.chips.targets(targets or []), None if against is None else setting.chips.target(against)
    shipped = Shipped(library, setting.chips) if library else None
    columns = list(shipped.targets) if shipped and not targets else columns
    cases = select_cases(inputs or [], includes or [], keyword)
    if shipped:
        shipped.ask_heuristic(cases, [model, *columns] if model else columns, compute_units)
    rows = work.coverage(cases, columns, setting, backend, model, shipped, each_case=each_case)
    if not keyword:
        setting.report_unused_rules()
    if rows and model:
        note(f"this counts only the cases that run on {model}, and do not run on at least one of the other chips")
    if rows:
        _print(map(json_line, work.as_objects(rows)) if as_json else work.as_lines(rows))
    else:
        note(f"every case that runs on {model} also runs on all of these chips")


def lint(
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUT",
            show_default=False,
            help="Test YAML, a TensileLite config, a folder of such files, a rule file or a job file. Rules are "
            "checked against the cases of the other inputs, and against the tests of any run folder that you "
            "add.",
        ),
    ] = None,
    includes: Includes = None,
    targets: Targets = None,
    rules: Rules = None,
    chips: ChipFiles = None,
    as_json: Json = False,
) -> None:
    """Find filters, marks and rules that miss the chip or the test which they are meant for.

    See docs/guides/coverage.md.
    """
    from kernelproof.jobs import lint as work
    from kernelproof.plan.setting import Setting
    from kernelproof.report.escaping import json_line

    setting = Setting(chips or [], rules or [])
    findings, files = work.lint(inputs or [], includes or [], targets or [], setting)
    if as_json:
        places = (each.place.rpartition(":") for each in findings)
        _print(
            json_line({"file": file, "line": int(line), "code": each.code, "text": each.text, "fix": each.fix})
            for each, (file, _, line) in zip(findings, places, strict=True)
        )
    else:
        _print(f"{each.place}: {each.code}: {each.text}\n  fix: {each.fix}" for each in findings)
        print(f"{len(findings) or 'no'} finding{'s' * (len(findings) != 1)} in {files:,} file{'s' * (files != 1)}")
    raise typer.Exit(ExitCode.FINDINGS if findings else ExitCode.GOOD)


def _print(lines: Iterable[str]) -> None:
    """Print the lines in large writes, since stdout may be unbuffered."""
    remaining = iter(lines)
    while chunk := list(itertools.islice(remaining, 4096)):
        sys.stdout.write("\n".join(chunk) + "\n")
