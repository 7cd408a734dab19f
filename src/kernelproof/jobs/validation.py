"""Check all that can be known of a job beforehand. A mistake in the last step must not wait for an hour's build."""

import os
import re
from collections.abc import Iterable, Iterator

from kernelproof.config.job import Build, Cases, Command, Ctest, Diff, Fuzz, Gtest, Job, Kernels, Step, Tests, has_tests
from kernelproof.errors import InputError, unknown
from kernelproof.jobs.paths import read_paths
from kernelproof.jobs.schedule import Schedule, combinations, inline_cases, plain_name
from kernelproof.plan.rules.rule import Rule
from kernelproof.plan.setting import Setting
from kernelproof.runner.drivers import ctest_entries, gtest
from kernelproof.runner.sharing import selections_in


def validate(job: Job, setting: Setting) -> None:
    _ = setting.rules  # Reading them finds their mistakes.
    read_paths(job, job.path.parent.resolve())
    parts: list[Job | Step] = [job, *(one for step in job.all_steps for one in combinations(step))]
    for step in parts:
        names = [name for name in inline_cases(step, job) if isinstance(name, str)] if isinstance(step, Cases) else []
        try:
            _check(step, setting)
            if isinstance(step, Fuzz):
                _check_search(step)
            if isinstance(step, Kernels):
                _check_cases(step, names, job)
        except InputError as error:
            line = step.line if isinstance(step, Step) else job.target_line
            raise InputError(f"{job.path}:{line}: {error}") from None


def require_bases(job: Job, plan: Schedule) -> None:
    """Raise if a step that is to run needs a base, and has none."""
    for step in plan.steps:
        if job.base or not isinstance(step, Command | Diff | Tests):
            continue
        own = (step.base or "").lower()
        if own == "true" or (isinstance(step, Diff) and len(step.diff) == 1 and own in ("", "false")):
            raise InputError(f"{job.path}:{step.line}: {step.name} needs a base; give base: REVISION, or --base")


def _check(step: Job | Step, setting: Setting) -> None:
    if targets := [name for name in getattr(step, "target", ()) if "$" not in name and name != "all"]:
        setting.chips.targets(targets)
    for name, value in step.env:
        if re.search(rf"\${name}\b", value):
            raise InputError(f"${name} is not expanded in env; write ${{{name}}}")
        if name == "GTEST_FILTER" and any(isinstance(one, Gtest) for one in getattr(step, "steps", [step])):
            raise InputError("GTEST_FILTER has no effect on a gtest step; give the step a filter")
    if isinstance(step, Gtest):
        gtest.check_arguments(step.args)
    if isinstance(step, Ctest) and not any(word.startswith("$") for word in step.args[:1]):
        ctest_entries.check_arguments(step.args)
    if isinstance(step, Build):
        commands = [source for source in step.build if re.fullmatch(r"make|ninja|\S+ -.*", source)]
        if commands:
            message = (
                f"build takes kernel sources, and {commands[0][:80]!r} looks like a command; put it in a `run` step"
            )
            raise InputError(message)


def _check_search(step: Fuzz) -> None:
    from kernelproof.plan.search.space import spaces_of

    if step.for_ is None and step.count is None:
        raise InputError("say how long to search, as in for: 10m, or give a count")
    if step.keyword:
        raise InputError(
            "a fuzz step takes no keyword, since it has no list of tests; "
            "to narrow the search, set keys of the operation, as in conv:dtype=f16"
        )
    spaces_of(name for name in step.fuzz if ".py:" not in name and "$" not in name)  # An earlier step may write a file.


def _check_cases(step: Kernels, names: list[str], job: Job) -> None:
    # These bring NumPy, which other jobs should not wait for.
    from kernelproof.backends import check_backend_name
    from kernelproof.numerics.declarations import parse_declarations
    from kernelproof.plan.suites import SUITES
    from kernelproof.verify.options import parse_requirements

    parse_declarations(step.declare)
    parse_requirements(step.require)
    for backend in step.backend:
        if "$" not in backend:
            check_backend_name(backend)
    for name in names:
        is_a_word = re.fullmatch(r"[\w:]+", name) and not (job.path.parent / step.cwd / name).exists()
        if is_a_word and name.lower().partition(":")[0] not in SUITES:
            raise InputError(f"{unknown('suite', name, SUITES)}. For a file that a step makes, write ./{name}")


def doubts(job: Job, setting: Setting) -> Iterator[str]:
    """Give the warnings that a job has before it starts."""
    yield from setting.rulebook.expired()
    parts: list[Job | Step] = [job, *job.all_steps]
    given = {name for part in parts for name, _ in part.env}
    for name, value in selections_in(os.environ).items():
        if value and name not in given:
            yield f"the inherited {name} is removed, since it changes what is checked; give it under env to keep it"
    for rule in rules_for_no_step(job, setting.rules):
        yield (
            f"{rule.source}: this rule is for the suite {' or '.join(rule.where.suites)}, "
            "but no step with tests has that name"
        )


def rules_for_no_step(job: Job, rules: Iterable[Rule]) -> Iterator[Rule]:
    """Give the rules that name suites, of which the job has none."""
    names, of_programs = [], []
    for step in (one for declared in job.all_steps for one in combinations(declared)):
        if has_tests(step):
            names.append(step.name)
        if isinstance(step, Kernels):
            names += (f"{step.name}/{backend}" for backend in step.backend)
        if isinstance(step, Gtest) and not step.is_one_program:
            names.append(f"{step.name}/")
            of_programs.append(f"{plain_name(step)}/")  # Which programs it finds is known only after the build.
    for rule in rules:
        if any(suite.startswith(tuple(of_programs)) for suite in rule.where.suites):
            continue
        if rule.where.suites and not any(map(rule.where.is_for_suite, names)):
            yield rule
