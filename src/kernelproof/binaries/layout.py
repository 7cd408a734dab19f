"""What the names in a library must be: where each file lies, and which files each target needs."""

from collections.abc import Callable, Iterator

from kernelproof.binaries import indexes
from kernelproof.binaries.libraries import HIPBLASLT, Library, is_library_file
from kernelproof.binaries.names import FOLDER, processor, runs_on
from kernelproof.binaries.violations import Violation

_CUSTOM = "rr_custom_kernels_"
_HELPERS = "Kernels.so-000-"
_CLEAN = "install into an empty prefix"
_REBUILD = "build the library for these targets, and install all of it"


def check_places(library: Library) -> Iterator[Violation]:
    for folder, files in library.folders.items():
        place = library.root / folder
        if folder and folder not in library.served:
            text = _why_stale(library, folder)
            yield from (Violation("stale-folder", place, text, f"remove it, or {_CLEAN}", name) for name in files)
            continue
        for name in files:
            if text := _why_misplaced(library, folder, name):
                yield Violation("misplaced", place, text, f"remove them, or {_CLEAN}", name)
            if name.endswith(".dat") and f"{name}.zlib" in files:
                text = "an index is there both plain and compressed, so a stale one may be read"
                yield Violation("two-indexes", place, text, f"remove the older, or {_CLEAN}", name)
    if not library.served:
        yield Violation("missing-file", library.root, "this library has no file for any target", _REBUILD)


def _why_stale(library: Library, folder: str) -> str:
    if not FOLDER.fullmatch(folder):
        return "the runtime never opens this folder, since it looks for the chip's name without features such as xnack"
    if library.is_outdated(folder):
        return f"the runtime never opens this folder, since the chip is now {library.chips.target(folder)}"
    named = {processor(target) for name in library.folders[folder] if (target := library.target_of(folder, name))}
    return f"no file in this folder is named for {folder}" + (
        f"; they are for {', '.join(sorted(named))}" if named else ""
    )


def _why_misplaced(library: Library, folder: str, name: str) -> str:
    target, is_strict = library.target_of(folder, name), library.owner == HIPBLASLT
    if name.startswith(_CUSTOM) and target not in (owners := _with_custom_kernels(library)):
        return f"only {' or '.join(owners) or 'a chip with `custom_kernels`'} has custom kernels"
    if library.is_flat:
        return ""
    if not folder:
        if is_library_file(name) and (is_strict or target):
            return "files lie in the root, beside the targets' folders"
    elif target is None:
        if is_strict and name != "metadata.yaml":
            return "files are named for no target"
    elif processor(target) != folder:
        return f"files named for {processor(target)} lie in the folder of {folder}"
    return ""


def _with_custom_kernels(library: Library) -> list[str]:
    return [chip.name for chip in library.chips if chip.custom_kernels]


def check_required(library: Library, is_wanted: Callable[[str], bool]) -> Iterator[Violation]:
    helped = {
        processor(library.target_of(folder, name) or "")
        for folder in set(library.served.values())
        for name in library.folders[folder]
        if name.startswith(_HELPERS)
    }
    for folder, files in library.folders.items() if library.served else ():
        if not files and FOLDER.fullmatch(folder) and not library.is_outdated(folder) and is_wanted(folder):
            yield Violation("missing-file", library.root, "targets' folders are empty", _REBUILD, folder)
    for target, folder in library.served.items():
        if not is_wanted(target):
            continue
        files = library.folders[folder]
        lacking = []
        if library.master(target) is None:
            lacking.append("TensileLibrary_lazy_TARGET.dat")
        # Not every build has helper kernels, but one that has them needs them for each target.
        if helped and target not in helped:
            lacking.append(f"{_HELPERS}TARGET.hsaco")
        for stem, suffixes in _hipblaslts(library, target):
            shared = (
                next(filter(None, (files.get(stem + each) for each in suffixes)), None) if library.is_flat else None
            )
            if any(f"{stem}_{target}{each}" in files for each in suffixes) or (shared and shared.damage):
                continue
            if shared is None:
                lacking.append(f"{stem}_TARGET{suffixes[0]}")
                continue
            held = list(shared.index.extra_ops) if shared.index else [each.target for each in shared.objects]
            if not any(runs_on(each, target, library.chips) for each in held):
                only = ", ".join(dict.fromkeys(held)) or "nothing"
                text = f"it holds only {only}, and lacks targets that the library serves"
                yield Violation("missing-target", shared.path, text, "build it for these too", target)
        for name in lacking:
            yield Violation(
                "missing-file", library.root, f"targets lack their {name}", _REBUILD, name.replace("TARGET", target)
            )


def _hipblaslts(library: Library, target: str) -> list[tuple[str, tuple[str, ...]]]:
    """The further files that it needs. In the flat layout, one without a target may serve all."""
    if library.owner != HIPBLASLT:
        return []
    needed = [("hipblasltTransform", (".hsaco",)), ("hipblasltExtOpLibrary", indexes.SUFFIXES), ("extop", (".co",))]
    if target in _with_custom_kernels(library) and not library.is_flat:
        needed.append((_CUSTOM.rstrip("_"), (".co",)))
    return needed
