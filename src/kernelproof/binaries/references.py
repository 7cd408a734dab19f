"""What a library's indexes refer to must be there, and what is there must be referred to."""

import re
from collections.abc import Iterator, Sequence

from kernelproof.binaries import indexes
from kernelproof.binaries.files import File
from kernelproof.binaries.libraries import Library
from kernelproof.binaries.names import processor, runs_on
from kernelproof.binaries.violations import Violation

_REBUILD = "build the library again, and install it into an empty prefix"


def check_references(library: Library) -> Iterator[Violation]:
    used: set[str] = set()
    for target in library.served:
        yield from _of_target(library, target, used)
    # Where a master could not be read, nothing is known of what it refers to.
    known = {target for target in library.served if (master := library.master(target)) and master.index}
    for folder, files in library.folders.items():
        if folder not in ("", *library.served):
            continue
        for name, file in files.items():
            owner = library.target_of(folder, name)
            judged = processor(owner) in known if owner else known == set(library.served)
            at_home = library.is_flat or not owner or processor(owner) == folder
            if name.startswith("TensileLibrary") and not name.endswith(".yaml") and judged and at_home:
                if indexes.stem_of(str(file.path)) not in used:
                    yield Violation(
                        "orphan",
                        file.path.parent,
                        "no index refers to these files",
                        f"remove them, or {_REBUILD}",
                        name,
                    )
            elif file.index and at_home:
                yield from _of_side_index(library, folder, file, file.index)


def _of_target(library: Library, target: str, used: set[str]) -> Iterator[Violation]:
    folder, master = library.served[target], library.master(target)
    if master is None or master.index is None:
        return
    place, base = library.root / folder, library.chips.detected(target).chip.base_name
    if master.index.processors and not {target, base, *library.chips.members(target)} & master.index.processors:
        text = f"it is named for {target}, and has rows only for {', '.join(sorted(master.index.processors))}"
        yield Violation("wrong-target", master.path, text, _REBUILD)
    if not (master.index.shards or master.index.solutions):
        yield Violation("missing-kernel", master.path, "this index has no solution", _REBUILD)
    code, settings = library.code(target), library.settings(target)
    for stem in (indexes.stem_of(master.path.name), *sorted(master.index.shards)):
        shard, own = library.index(folder, stem), code.get(stem.removesuffix(f"_{target}"), [])
        if shard is master and master.index.solutions:  # It is not lazy, and all objects are loaded with it.
            own = [file for files in code.values() for file in files]
        used.update(indexes.stem_of(str(file.path)) for file in (*own, *filter(None, [shard])))
        if shard is None:
            yield Violation(
                "missing-shard", place, "a master index refers to shards that are not there", _REBUILD, stem + ".dat"
            )
        elif shard.index and shard is not master and (text := _why_unfit(stem, shard.index)):
            yield Violation("missing-kernel", place, text, _REBUILD, shard.path.name)
        elif shard.index and shard.index.kernels and not own:
            yield Violation("missing-kernel", place, "shards have no code object", _REBUILD, shard.path.name)
        elif shard.index and shard.index.kernels:
            for setting in sorted(settings):
                fitting = [
                    file
                    for file in (*own, *code.get("Kernels.so-000", ()))
                    if any(runs_on(each, setting, library.chips) for each in library.settings_of(file, target))
                ]
                if missing := _absent(shard.index.kernels, fitting):
                    text = f"solutions name kernels that their shard's code for {setting} lacks"
                    yield from (
                        Violation("missing-kernel", place, text, _REBUILD, f"{shard.path.name}: {name}")
                        for name in missing
                    )


def _why_unfit(stem: str, shard: indexes.Index) -> str:
    if not (shard.solutions or shard.shards):
        return "shards have no solution"
    named = re.search(r"Contraction_l_\w+?_Dijk", stem)
    if named and any(each.operation_identifier not in ("", named[0]) for each in shard.types):
        return "shards have solutions for other transposes than their names say"
    return ""


def _of_side_index(library: Library, folder: str, file: File, index: indexes.Index) -> Iterator[Violation]:
    files = library.folders[folder]
    masters = [master for target in library.served if (master := library.master(target))]
    reported = {stem for master in masters if master.index for stem in master.index.shards}
    for stem in (
        sorted(index.shards - reported)
        if all(master.index for master in masters) and not file.path.name.startswith("TensileLibrary")
        else ()
    ):
        if library.index(folder, stem) is None:
            yield Violation(
                "missing-shard", file.path, "it maps solutions to shards that are not there", _REBUILD, stem + ".dat"
            )
    for target, calls in index.extra_ops.items():
        for name in sorted({name for name, _ in calls}):
            if name in files:
                missing = _absent(frozenset(kernel for held, kernel in calls if held == name), [files[name]])
            else:  # A served target's own object is required anyway.
                missing = [] if target in library.served and name == f"extop_{target}.co" else ["the whole file"]
            for kernel in missing:
                yield Violation(
                    "missing-kernel", file.path, "it names kernels that are not there", _REBUILD, f"{name}: {kernel}"
                )


def _absent(kernels: frozenset[str], files: Sequence[File]) -> list[str]:
    """A damaged file is a finding already."""
    if any(file.damage for file in files):
        return []
    return sorted(kernels.difference(kernel.name for file in files for each in file.objects for kernel in each.kernels))
