"""What to build: sources with their own pins, lists of such cases, and the targets that the command line asks for."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from kernelproof.binaries.recipe import LANGUAGES, VENDORS, Recipe
from kernelproof.config.text import read_log, read_text, split_words
from kernelproof.config.yaml_nodes import load_yaml
from kernelproof.errors import InputError, about, unknown
from kernelproof.targets.chips import Chips, split_names

_KEYS = ("target", "require", "flags", "kernel")
_DIRECTIVE = re.compile(r"(?://|#|\*)\s*kernelproof\s*:\s*(\w*)\s*[=:]?\s*(.*?)\s*(?:\*/.*)?$", re.IGNORECASE)
_CHOOSES_TARGET = re.compile(
    r"--?(offload-arch|cuda-gpu-arch|amdgpu-target|mcpu|march|target|arch|gencode|generate-code|gpu-architecture|gpu-code|code)(=|$)"
)
_KERNEL = re.compile(r"\w+\(.*\)")
_EXAMPLE = "- {source: gemm.hip, target: gfx942, require: fp8}"


@dataclass(frozen=True, slots=True)
class Asked:
    """What the command line gives for every source."""

    targets: Sequence[str]
    flags: Sequence[str]
    requires: Sequence[str]
    kernels: Sequence[str]
    detect: Callable[[], str]  # This machine's chip.


@dataclass(slots=True)
class _Wishes:
    """What a source's comments, or a case, ask of its build."""

    targets: list[str] = field(default_factory=list)
    pinned_at: str = ""
    requires: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    kernels: list[str] = field(default_factory=list)

    def add(self, key: str, value: str, place: str, chips: Chips) -> None:
        with about(place):
            if key not in _KEYS:
                raise unknown("key", key, _KEYS)
            if not value:
                raise InputError(f"{key} needs a value; give one, or remove it")
            if key == "target":
                self.targets, self.pinned_at = [*self.targets, *_targets(value, chips)], self.pinned_at or place
            elif key == "require":
                self.requires += value.lower().replace(",", " ").split()
            elif key == "flags":
                self.flags += _flags(value)
            elif _KERNEL.fullmatch(spelled := "".join(value.split())):
                self.kernels.append(spelled)
            else:
                raise InputError(f"{value[:80]}: expected a kernel and its arguments, as in scale(*fp16, i32, 64)")


def plan_builds(inputs: Sequence[Path], asked: Asked, chips: Chips, notes: list[str]) -> list[Recipe]:
    common = _Wishes()
    for key, values in zip(_KEYS, (asked.targets, asked.requires, asked.flags, asked.kernels), strict=True):
        for value in values:
            common.add(key, value, f"--{key}", chips)
    recipes: dict[str, Recipe] = {}
    cases = [each for path in inputs for each in _cases(path, chips)]
    for source, case, place in cases:
        for recipe in _recipes(source, case, place, common, asked.detect, chips, notes):
            earlier = recipes.get(recipe.id, recipe)
            recipes[recipe.id] = replace(recipe, requires=tuple(dict.fromkeys(earlier.requires + recipe.requires)))
    # A target that no source takes is `unsupported` for one that has no pin. A pin has said what it overrides.
    taken = {recipe.target for recipe in recipes.values()}
    unpinned = (
        (source, place) for source, case, place in cases if not (case.targets or _directives(source, chips).targets)
    )
    for source, place in itertools.islice(unpinned, 1):
        left = (Recipe(str(source), target, place=place) for target in common.targets if target not in taken)
        recipes |= {recipe.id: recipe for recipe in left}
    return list(recipes.values())


def _targets(text: str, chips: Chips) -> Iterator[str]:
    for name in split_names([text.lower()]):
        if chips.members(name) or (name.startswith("sm_") and chips.find(name)):  # sm_90a is not sm_90.
            yield name
        else:
            chosen = chips.targets([] if name == "all" else [name])
            yield from (str(each) for each in chosen if each.chip.kind != "cpu" or name == "cpu")


def _flags(text: str) -> list[str]:
    words = list(split_words(text))
    for word in filter(_CHOOSES_TARGET.match, words):
        raise InputError(
            f"{word} selects a target, which a compiler flag must not do here; "
            "name the chip with --target or `target` instead"
        )
    return words


def _cases(path: Path, chips: Chips) -> Iterator[tuple[Path, _Wishes, str]]:
    if path.is_dir():
        sources = [each for each in sorted(path.rglob("*")) if each.suffix.lower() in LANGUAGES and each.is_file()]
        # Most Python files are not kernels.
        sources = [each for each in sources if each.suffix != ".py" or _directives(each, chips).kernels]
        if not sources:
            raise InputError(f"{path} holds no source; give a folder with {', '.join(LANGUAGES)} files")
        yield from ((each, _Wishes(), str(each)) for each in sources)
    elif path.suffix.lower() in (".yaml", ".yml"):
        yield from _listed(path, chips)
    else:
        yield path, _Wishes(), str(path)


def _listed(path: Path, chips: Chips) -> Iterator[tuple[Path, _Wishes, str]]:
    root = load_yaml(read_text(path), str(path))
    if (
        root is None
        or not isinstance(root.value, dict)
        or list(root.value) != ["builds"]
        or not root.get("builds").items
    ):
        raise InputError(
            f"{path}:{root.line if root else 1}: expected only a list under `builds:`, such as: {_EXAMPLE}"
        )
    for entry in root.get("builds").items:
        source, case = entry.get("source").value, _Wishes()
        if not (isinstance(entry.value, dict) and isinstance(source, str) and source):
            raise InputError(f"{path}:{entry.line}: a case is a mapping with one source, as in: {_EXAMPLE}")
        for key, node in entry.value.items():
            for item in () if key == "source" else node.items or [node]:
                case.add(key, item.value if isinstance(item.value, str) else "", f"{path}:{item.line}", chips)
        yield path.parent / source, case, f"{path}:{entry.line}"


def _directives(source: Path, chips: Chips) -> _Wishes:
    wishes = _Wishes()
    # The compiler reads the source, and takes any bytes in a comment. Only the directives matter here.
    for number, line in enumerate(read_log(source).split("\n"), 1):
        if "kernelproof" in line.lower() and (found := _DIRECTIVE.search(line.strip()[:2000])):
            wishes.add(found[1].lower(), found[2], f"{source}:{number}", chips)
    return wishes


def _recipes(
    source: Path, case: _Wishes, place: str, common: _Wishes, detect: Callable[[], str], chips: Chips, notes: list[str]
) -> Iterator[Recipe]:
    if source.suffix.lower() not in LANGUAGES:
        raise InputError(f"{place}: {source.name} is in no known language; give a {', '.join(LANGUAGES)} or .yaml file")
    language, own = LANGUAGES[source.suffix.lower()], _directives(source, chips)
    if pin := next((each for each in (case, own) if each.targets), None):
        targets = pin.targets
        for other in (each for each in (own, common) if each.targets and set(each.targets) != set(targets)):
            overridden = f"{other.pinned_at} {';'.join(other.targets)}"
            notes.append(f"{pin.pinned_at} pins {source.name} to {';'.join(targets)}, which overrides {overridden}")
    elif common.targets:  # With two vendors' chips, each source takes its own.
        targets = [each for each in common.targets if each.startswith(VENDORS[language])] or common.targets[:1]
    elif (detected := detect()) in ("cpu", "unnamed"):
        raise InputError(
            f"{place}: no target is given for this source, and no GPU was found; give --target, "
            "or a comment such as `kernelproof: target gfx942`"
        )
    else:
        targets = [chips.detected(detected).chip.name]
    kernels = case.kernels or own.kernels or common.kernels
    if language == "Triton" and not kernels:
        raise InputError(
            f"{place}: Triton needs a kernel's arguments; give --kernel 'NAME(*fp16, i32, 64)', "
            "or a comment such as `kernelproof: kernel NAME(...)`"
        )
    if (case.flags or own.flags) if language == "Triton" else (case.kernels or own.kernels):
        misplaced = "flags" if language == "Triton" else "kernel"
        raise InputError(f"{place}: a {language} source takes no `{misplaced}`; remove it")
    if language == "Triton" and common.kernels and kernels != common.kernels:
        notes.append(f"{place} names its own kernels, which override --kernel")
    if language == "Triton" and common.flags:
        notes.append(f"{place} is Triton, which takes no --flags; give options such as num_warps=8 in its kernel")
    flags = () if language == "Triton" else (*own.flags, *case.flags, *common.flags)
    for kernel in kernels if language == "Triton" else [""]:
        for target in targets:
            yield Recipe(str(source), target, flags, (*own.requires, *case.requires, *common.requires), kernel, place)
