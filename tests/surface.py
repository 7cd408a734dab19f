"""What programs may be written against, one promise on each line.

As a script, it prints those not yet released, which `make surface` adds to `released/surface.txt`.
"""

import contextlib
import dataclasses
import importlib.util
import inspect
import re
from pathlib import Path

import typer.main

import kernelproof
from kernelproof import pytest_plugin
from kernelproof.cli import app
from kernelproof.config.job_file import job_schema
from kernelproof.errors import ExitCode, InputError
from kernelproof.ops import all_operations, make_problem, parse_problem
from kernelproof.results.outcome import Outcome

NEED_TORCH = ("define", "assert_matches")
RELEASED = Path(__file__).parent / "released"


def released():
    """What has been promised, less what CHANGELOG.md has withdrawn with an upgrade step."""
    promised, withdrawn = (set((RELEASED / name).read_text().splitlines()) for name in ("surface.txt", "withdrawn.txt"))
    return promised - withdrawn


def today(*, with_torch):
    return {*_python(with_torch), *_commands(), *_pytest(), *_job_keys(job_schema(), "job "), *_problems(), *_endings()}


def _arguments(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for number, each in enumerate(parameters):
        place = each.kind.description if each.kind > each.POSITIONAL_OR_KEYWORD else f"position {number}"
        yield f"python {name}({each.name}): {place}" + ("" if each.default is each.empty else f" = {each.default!r}")


def _python(with_torch):
    for name in (each for each in kernelproof.__all__ if with_torch or each not in NEED_TORCH):
        thing = getattr(kernelproof, name)
        if inspect.isfunction(thing):
            yield from _arguments(name, thing)
        elif issubclass(thing, Exception):
            yield from (f"python {name} extends {base.__name__}" for base in thing.__mro__[1:-2])
    fields = dataclasses.fields(kernelproof.Verdict)
    internal = {each.name for each in fields if each.metadata.get("internal")}
    names = {*dir(kernelproof.Verdict), *(each.name for each in fields)} - internal
    yield from (f"python Verdict.{name}" for name in names if not name.startswith("_"))
    if with_torch:
        defined = kernelproof.define(lambda x: x, inputs={"x": "f32[n]"}, sizes={"n": 3})
        yield from _arguments("define().at", defined.at)
        yield from _arguments("define().edges", defined.edges)
        yield f"python define().sizes: a {type(defined.sizes).__name__}"
        yield from (f"python define().at({key}) = {value}" for key, value in defined.fields(defaults=True).items())


def _commands():
    root = typer.main.get_command(app)
    for name, command in {"kernelproof": root, **root.commands}.items():
        for each in command.params:
            if each.param_type_name == "argument":
                yield f"command {name} {each.metavar or each.name}" + "..." * (each.nargs == -1)
                continue
            form = "" if each.is_flag else " VALUE" + "..." * each.multiple
            default = "" if each.is_flag or each.default in (None, "") else f" = {each.default}"
            yield from (f"command {name} {flag}{form}{default}" for flag in each.opts)


def _pytest():
    found = []

    class Parser:
        def getgroup(self, name):
            return self

        def addoption(self, name, *help, **options):
            found.append(f"pytest {name}")

        addini = addoption

    pytest_plugin.pytest_addoption(Parser())
    return [*found, *(f"pytest mark {name}" for name in pytest_plugin._MARKS)]


def _job_keys(schema, path):
    for each in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *filter(None, [schema.get("items")])):
        kinds = [name for name in each.get("required", ()) if name != "name"] if "oneOf" in schema else []
        yield from _job_keys(each, path + "".join(f"({kind})." for kind in kinds))
    for name, inner in schema.get("properties", {}).items():
        yield path + name + " is required" * (name in schema["required"])
        yield from _job_keys(inner, f"{path}{name}.")


def _problems():
    """The id of one problem of each operation, with the default of every key that this id leaves out."""
    ids = {found[1] for line in released() if (found := re.match(r"problem (\S+): ", line))}
    problems = list(map(parse_problem, ids))
    problems += [_plainest(op) for op in all_operations() if all(problem.op is not op for problem in problems)]
    for problem in problems:
        left_out = problem.fields(defaults=True).items() - problem.fields().items()
        yield from (f"problem {problem}: {key}={value}" for key, value in left_out)


def _plainest(op):
    """An operation's probe, without the keys that it can do without."""
    problem = parse_problem(f"{op.name}:{op.probe}")
    for dropped in problem.fields():
        with contextlib.suppress(InputError):
            plainer = make_problem(op.name, {key: value for key, value in problem.fields().items() if key != dropped})
            if plainer.op is op:
                problem = plainer
    return problem


def _endings():
    yield from (f"outcome {each}" for each in Outcome)
    yield from (f"exit {each.value}: {each.name.lower()}" for each in ExitCode)


if __name__ == "__main__":
    for promise in sorted(today(with_torch=importlib.util.find_spec("torch") is not None) - released()):
        print(promise)
