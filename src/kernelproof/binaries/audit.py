"""Open every object below a path, and hold each against its name, its label, its library and the wanted targets."""

import collections
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelproof.binaries import layout
from kernelproof.binaries.files import File, in_parallel, read_file, tree
from kernelproof.binaries.libraries import Library, find_libraries
from kernelproof.binaries.names import FOLDER, agree, named_target, processor, runs_on
from kernelproof.binaries.references import check_references
from kernelproof.binaries.violations import Finding, Violation, fold
from kernelproof.errors import SetupError
from kernelproof.targets.chips import Chips, split_names

Wanted = Mapping[str, Sequence[str]]  # Each name that the user gave, and the targets of which one must be served.
_ALL = "all"
_RIGHT_TARGET = "build them again with a compiler and a bundler that know the target"


@dataclass(slots=True)
class Tally:
    objects: int = 0
    kernels: int = 0
    spilling: int = 0  # Kernels that spill vector registers.
    solutions: int = 0
    problem_types: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Audit:
    libraries: list[Library]
    targets: dict[str, Tally]
    files: int  # That hold code or an index.
    findings: list[Finding]
    notes: list[str]


def wanted_targets(texts: Iterable[str], chips: Chips) -> Wanted:
    """`all` asks for nothing but what is there."""
    names = split_names(texts)
    return {name.lower(): [] if name.lower() == _ALL else list(map(str, chips.targets([name]))) for name in names}


def audit(path: Path, chips: Chips, wanted: Wanted) -> Audit:
    read = functools.partial(read_file, machines=chips.machines, alone=not path.is_dir())
    if path.is_dir() and path.name in ("", ".."):  # Its name may be a target's.
        path = path.resolve()
    paths, folders = tree(path)
    files = list(in_parallel(read, paths))
    libraries = find_libraries(files, chips, walked=folders) if path.is_dir() else []
    # The runtime opens no other folder of `library` than a target's.
    unopened = [each for each in libraries if each.root.parent.name == "library" and each.root != path]
    libraries = [each for each in libraries if each not in unopened]
    opened = [file for file in files if file.objects or file.index or file.damage]
    if not opened:
        raise SetupError(f"{path} holds no GPU code, which is not a pass; give a code object, a library or a prefix")
    stale = {each.root / name for each in libraries for name in each.folders if name and name not in each.served}
    stale |= {each.root / name for each in unopened for name in each.folders}
    owned = {each.root / name for each in libraries for name in each.folders}
    violations: list[Violation] = []
    for library in libraries:
        violations += layout.check_places(library)
        violations += layout.check_required(
            library,
            lambda name: not wanted or _ALL in wanted or any(_serves([name], each, chips) for each in wanted.values()),
        )
        violations += check_references(library)
    current = [file for file in opened if file.path.parent not in stale]
    for file in current:
        violations += check_file(file, chips, in_library=file.path.parent in owned)
    violations += _check_wanted(
        path, libraries, [file for file in current if file.path.parent not in owned], wanted, chips
    )
    masters = (each.master(target) for each in libraries for target in each.served)
    notes = [
        f"{file.path} is YAML, so what it refers to was not checked"
        for file in masters
        if file and file.path.suffix == ".yaml" and not file.damage
    ]
    notes += [
        f"{each.root} is not named after a target, so the runtime never opens it and it was not checked"
        for each in unopened
    ]
    return Audit(libraries, _tallies(opened, libraries), len(opened), fold(violations), list(dict.fromkeys(notes)))


def check_file(file: File, chips: Chips, *, in_library: bool = False) -> Iterator[Violation]:
    folder, name = file.path.parent, file.path.name
    if file.damage:
        cause, _, detail = file.damage.partition(": ")
        yield Violation("damaged", folder, cause, "build or copy these again", f"{name}: {detail}")
    if any(each.spoiled for each in file.objects):
        yield Violation("damaged", folder, "its checksum does not match", "build or copy these again", name)
    named = None if file.is_host else named_target(name, chips, folder.name)
    # A library's layout rules hold names against folders.
    housed = folder.name if FOLDER.fullmatch(folder.name) and not file.is_host and not (in_library and named) else None
    by_folder = f"the folder says {housed}"
    for each in file.objects:
        if each.target.startswith("machine-"):
            text = f"the ELF header gives {each.target}, which no known chip has"
            yield Violation(
                "wrong-target", folder, text, "build these again, or give its `machine` in --chips FILE", name
            )
            continue
        claims = {
            f"the bundle's label says {each.label or 'nothing'}": each.label is None
            or agree(each.label, each.target, chips),
            f"the metadata says {each.noted}": not each.noted or agree(each.noted, each.target, chips),
            f"the name says {named}": not named or runs_on(each.target, named, chips) or _among(named, file, chips),
            by_folder: not housed or runs_on(each.target, housed, chips),
        }
        if wrong := [claim for claim, holds in claims.items() if not holds]:
            text = f"the code is for {each.target}, but {' and '.join(wrong)}"
            fix = _RIGHT_TARGET
            if wrong == [by_folder]:
                fix = f"move them to a folder named {processor(each.target)}, or build them for {housed}"
            yield Violation("wrong-target", folder, text, fix, name)


def _among(named: str, file: File, chips: Chips) -> bool:
    """A fatbin for one chip usually has PTX for later ones too."""
    return named.startswith("sm_") and any(runs_on(each.target, named, chips) for each in file.objects)


def _serves(built: Iterable[str], targets: Sequence[str], chips: Chips) -> bool:
    return any(runs_on(each, target, chips) for each in built for target in targets)


def _check_wanted(
    path: Path, libraries: Sequence[Library], loose: Sequence[File], wanted: Wanted, chips: Chips
) -> Iterator[Violation]:
    """Each library and each host file must serve them. Other objects are one for each target, so any may."""
    holders = {
        each.root: {setting for target in each.served for setting in each.whole_settings(target)} for each in libraries
    }
    for file in loose:
        if file.objects:
            holders.setdefault(file.path if file.is_host else path, set()).update(each.target for each in file.objects)
    for name, targets in (pair for pair in wanted.items() if pair[1]):
        alike = {
            place: built
            for place, built in holders.items()
            if not built or any(each.startswith("gfx") == targets[0].startswith("gfx") for each in built)
        }
        for place, built in (alike or holders or {path: set()}).items():
            if not _serves(built, targets, chips):
                text = f"it has code only for {', '.join(sorted(built)) or 'no target'}"
                yield Violation("missing-target", place, text, "build it for these too", name)


def _tallies(files: Iterable[File], libraries: Iterable[Library]) -> dict[str, Tally]:
    tallies = collections.defaultdict[str, Tally](Tally)
    for each in (each for file in files for each in file.objects):
        tally = tallies[processor(each.target)]
        tally.objects += 1
        tally.kernels += len(each.kernels)
        tally.spilling += sum(kernel.spills > 0 for kernel in each.kernels)
    for library in libraries:
        for target in library.served:
            tally, fnuz = tallies[target], library.chips.detected(target).chip.fp8 == "fnuz"
            tally.solutions += sum(index.solutions for _, index in library.indexes_for(target))
            tally.problem_types = sorted(
                {*tally.problem_types, *(each.spelled(fnuz=fnuz) for each in library.problem_types(target))}
            )
    return dict(sorted(tallies.items(), key=lambda pair: (len(pair[0].partition("-")[0]), pair[0])))
