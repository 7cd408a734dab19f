"""A library of Tensile kernels: which files are its own, whose library it is, and what it serves."""

import collections
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelproof.binaries import indexes
from kernelproof.binaries.files import INDEX_PREFIXES, File
from kernelproof.binaries.names import agree, named_target, processor, runs_on
from kernelproof.binaries.problem_types import ProblemType
from kernelproof.targets.chip import SETTINGS, features, target_id
from kernelproof.targets.chips import Chips

OWNERS = {"hipblaslt": "hipBLASLt", "hipsparselt": "hipSPARSELt", "rocblas": "rocBLAS"}
HIPBLASLT = OWNERS["hipblaslt"]
_HIPBLASLTS = ("hipblasltTransform", "hipblasltExtOp", "extop_")
_TELLING = (*INDEX_PREFIXES, *_HIPBLASLTS, "Kernels.so-000-")
_SUFFIXES = (".dat", ".zlib", ".co", ".hsaco", ".yaml")
_CODE = re.compile(rf"(.*?){SETTINGS}\.(?:co|hsaco)")


@dataclass(frozen=True)
class Library:
    root: Path
    owner: str
    folders: Mapping[str, Mapping[str, File]]  # By name, and then by file name. The root's own files are under "".
    chips: Chips

    @functools.cached_property
    def is_flat(self) -> bool:
        """A stale folder beside a flat library does not make it another."""
        return not self._live and (set(self.folders) == {""} or bool(self._named("")))

    def target_of(self, folder: str, name: str) -> str | None:
        return named_target(name, self.chips, folder)

    @functools.cached_property
    def served(self) -> dict[str, str]:
        """Each target, and its folder. A folder that holds nothing of its own serves none."""
        return dict.fromkeys(sorted(self._named("")), "") if self.is_flat else {each: each for each in self._live}

    def code(self, target: str, *, shared: bool = False) -> dict[str, list[File]]:
        """By stem, since an object may be built once for each setting of a feature. `shared` ones name no target."""
        folder, named = self.served[target], "" if shared else target
        code = collections.defaultdict[str, list[File]](list)
        for name, file in self.folders[folder].items():
            if (found := _CODE.fullmatch(name)) and processor(self.target_of(folder, name) or "") == named:
                code[found[1].removesuffix(target)[:-1]].append(file)
        return dict(code)

    def settings_of(self, file: File, target: str) -> set[str]:
        """The target IDs that a file serves a chip under. Its ELF headers outrank its name."""
        named = features(file.path.name)
        held = [features(each.target) for each in file.objects if runs_on(each.target, target, self.chips)]
        return {target_id(target, named | each) for each in held or [{}]}

    def settings(self, target: str) -> set[str]:
        """Those that any of its files is built for."""
        files = (file for files in self.code(target).values() for file in files)
        return {each for file in files for each in self.settings_of(file, target) if features(each)} or {target}

    def whole_settings(self, target: str) -> set[str]:
        """Those under which all its code loads."""
        whole = {target}
        for files in (*self.code(target).values(), *self.code(target, shared=True).values()):
            pairs = itertools.product(whole, {each for file in files for each in self.settings_of(file, target)})
            whole = {target_id(target, features(a) | features(b)) for a, b in pairs if agree(a, b, self.chips)}
        return whole

    @functools.cached_property
    def _live(self) -> list[str]:
        return [folder for folder in self.folders if folder in self._named(folder) and not self.is_outdated(folder)]

    def _named(self, folder: str) -> set[str]:
        targets = (self.target_of(folder, name) for name in self.folders.get(folder, ()) if is_library_file(name))
        return set(map(processor, filter(None, targets)))

    def is_outdated(self, folder: str) -> bool:
        chip = self.chips.find(folder)
        return bool(chip and folder in chip.old_names)

    def index(self, folder: str, stem: str) -> File | None:
        """A shard that serves several targets may lie in the root."""
        places = (
            self.folders.get(place, {}).get(stem + suffix) for place in (folder, "") for suffix in indexes.SUFFIXES
        )
        return next(filter(None, places), None)

    def master(self, target: str) -> File | None:
        files = self.folders[self.served[target]]
        names = [
            f"TensileLibrary_{lazy}{target}{end}" for end in (*indexes.SUFFIXES, ".yaml") for lazy in ("lazy_", "")
        ]
        if self.is_flat:
            names += ["TensileLibrary.dat", "TensileLibrary.yaml"]
        return next((files[name] for name in names if name in files), None)

    def indexes_for(self, target: str) -> Iterator[tuple[File, indexes.Index]]:
        """Its master and the shards that this refers to, as far as they could be read."""
        if (master := self.master(target)) and master.index:
            shards = (self.index(self.served[target], stem) for stem in sorted(master.index.shards))
            yield from ((file, file.index) for file in (master, *shards) if file and file.index)

    def problem_types(self, target: str) -> set[ProblemType]:
        return {each for _, index in self.indexes_for(target) for each in index.types}


def is_library_file(name: str) -> bool:
    return name.endswith(_SUFFIXES)


def find_libraries(files: Iterable[File], chips: Chips, *, walked: Iterable[Path] = ()) -> list[Library]:
    """Find the libraries among the files. The folders that were `walked` also show one that has lost its files."""
    by_folder = collections.defaultdict[Path, dict[str, File]](dict, {folder: {} for folder in walked})
    for file in files:
        by_folder[file.path.parent][file.path.name] = file
    roots = collections.defaultdict[Path, dict[str, dict[str, File]]](dict)
    for folder, names in by_folder.items():
        is_targets = folder.name.startswith("gfx")
        root = folder.parent if is_targets else folder
        roots[root][folder.name if is_targets else ""] = names
    libraries = []
    for root, folders in roots.items():
        every = [name for names in folders.values() for name in names]
        # Its own folder is one level up, or two where a version stands between.
        above = [part.lower() for part in root.absolute().parts[-3:]][::-1] if root.absolute().name == "library" else []
        owner = next((OWNERS[part] for part in above if part in OWNERS), "")
        if owner or any(name.startswith(_TELLING) for name in every):
            owner = owner or (HIPBLASLT if any(name.startswith(_HIPBLASLTS) for name in every) else "Tensile")
            libraries.append(Library(root, owner, folders, chips))
    return libraries
