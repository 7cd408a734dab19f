"""Marks that miss a chip, and instructions that a chip lacks."""

import collections
from collections.abc import Iterator, Sequence

from kernelproof.config.yaml_nodes import Node, to_python, walk
from kernelproof.plan.findings import Finding, missed_steppings
from kernelproof.plan.formats import File
from kernelproof.plan.tensile.marks import CHIP_MARK, Config, Mark, read_marks, relative_path
from kernelproof.plan.tensile.meaning import ProblemType
from kernelproof.plan.tensile.reader import groups, load, read
from kernelproof.targets.chip import Chip, InputType, Target
from kernelproof.targets.chips import Chips

_INPUT_TYPES: dict[str, InputType] = {
    "f64_": "f64",
    "f32_": "f32",
    "f16_": "f16",
    "bf16_": "bf16",
    "i8_": "i8",
    "f8e": "f8",
    "f6e": "f6",
    "f4e": "f4",
}


def lint(files: Sequence[File], chips: Chips, targets: Sequence[Target]) -> Iterator[Finding]:
    for file in files:
        collections.deque(read(file), maxlen=0)  # A config that cannot be read is not clean.
        root = load(file)
        config = Config(name=relative_path(file).as_posix(), source=f"{file.path}:1", marks=read_marks(file, root))
        yield from _marks(config.marks, chips)
        running = [target.chip for target in targets if target.chip.vendor == "amd" and config.fate(target) is None]
        yield from _instructions(file, root, running, chips)


def _marks(marks: Sequence[Mark], chips: Chips) -> Iterator[Finding]:
    named: dict[str, list[tuple[Mark, Chip]]] = {"skip": [], "xfail": []}
    for mark in marks:
        if match := CHIP_MARK.fullmatch(mark.name.lower()):
            chip = chips.find(match[2])
            if chip and mark.name in (f"{match[1]}-{name}" for name in (chip.name, *chip.old_names)):
                named[match[1]].append((mark, chip))
            else:
                fix = (
                    f"write {match[1]}-{chip.name}" if chip else "name each chip in full, or add the chip with --chips"
                )
                yield Finding(
                    mark.source, "no-chip", f"{mark.name} names no known chip exactly, so it has no effect", fix
                )
    for verb, pairs in named.items():
        covered = [chip for _, chip in named["skip"] + named["xfail"]]
        for mark, chip in pairs:
            yield from missed_steppings(mark.source, [chip], covered, chips, f"{verb}-{{}}")


def _instructions(file: File, root: Node, running: Sequence[Chip], chips: Chips) -> Iterator[Finding]:
    """One finding for a file, at the first instruction that is amiss, since one line of marks mends them all."""
    lacking: dict[str, dict[str, None]] = {}
    lines = []
    for group in groups(file, root):
        if (kind := _input_type(group.problem_type)) is None:
            continue
        sparse = bool(group.problem_type.given.get("Sparse"))
        for line, shape in _shapes(group.node):
            for chip in running:
                if (shapes := chip.shapes_of(kind, sparse=sparse)) is not None and shape not in shapes:
                    lacking.setdefault(chip.name, {})[f"{'sparse ' * sparse}{kind} {shape}"] = None
                    lines.append(line)
    if lacking:
        text = "; ".join(f"{name} is not skipped, and has no {' or '.join(shapes)}" for name, shapes in lacking.items())
        names = dict.fromkeys(
            each.name for name in lacking for each in chips.select(f"{chips.target(name).chip.base_name}-all")
        )
        yield Finding(
            f"{file.path}:{min(lines)}", "no-instruction", text, f"add skip-{', skip-'.join(names)} to the marks"
        )


def _input_type(problem_type: ProblemType) -> InputType | None:
    """Mixed narrow types take the wider one's instruction."""
    if problem_type.is_tf32:
        return "tf32"
    return next(
        (
            kind
            for start, kind in _INPUT_TYPES.items()
            if any(name.startswith(start) for name in problem_type.multiplied)
        ),
        None,
    )


def _shapes(group: Node) -> Iterator[tuple[int, str]]:
    for mapping in walk(group, set()):
        given = mapping.get("MatrixInstruction")
        # Among fork parameters it is a list of instructions, and in their Groups a single one.
        for node in given.items if any(isinstance(each.value, list) for each in given.items) else [given]:
            if isinstance(numbers := to_python(node), list) and len(numbers) >= 4:
                yield node.line, "x".join(map(str, numbers[:3]))
