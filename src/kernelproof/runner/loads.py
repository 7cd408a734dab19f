"""`--loads PREFIX`: hold what a suite loaded against a prefix, and audit the kernels that it read."""

import collections
import contextlib
import dataclasses
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from kernelproof.binaries.audit import audit
from kernelproof.binaries.files import walk
from kernelproof.binaries.libraries import OWNERS
from kernelproof.binaries.names import named_target, processor, runs_on
from kernelproof.errors import InputError, KernelproofError, SetupError, note
from kernelproof.plan.setting import Setting
from kernelproof.report.binaries import finding_lines
from kernelproof.results.journal import Loaded
from kernelproof.results.outcome import Incident
from kernelproof.runner.loader_trace import Watch
from kernelproof.runner.recorder import Recorder
from kernelproof.runner.supervisor import Workers

# Each of these points a library away from the kernels beside it.
_OVERRIDES = {
    "libhipblaslt": ("HIPBLASLT_TENSILE_LIBPATH", "HIPBLASLT_EXT_OP_LIBRARY_PATH"),
    "libhipsparselt": ("HIPSPARSELT_TENSILE_LIBPATH",),
    "librocblas": ("ROCBLAS_TENSILE_LIBPATH",),
}


class Prefix:
    """The folder that a build is installed in, with its libraries and its kernels."""

    def __init__(self, path: Path, setting: Setting, *, needs_kernels: bool = True) -> None:
        if sys.platform != "linux":
            raise SetupError("--loads needs Linux; leave it out")
        if not path.is_dir():
            raise InputError(f"--loads {path}: there is no such folder; give the prefix that the build is installed in")
        self.path, self._setting, files = path.resolve(), setting, walk(path.resolve())
        self._libraries = collections.defaultdict[str, set[Path]](set)  # By name: each file or link that has it.
        for file in files:
            if (name := _library_name(file)) and file.is_file():
                self._libraries[name].add(file)
        if not self._libraries:
            raise InputError(
                f"--loads {path}: it holds no shared library; give the prefix that the build is installed in"
            )
        self._folders = set(filter(_holds_kernels, {file.parent for file in files}))
        self._kernel_files = {file for file in files if file.parent in self._folders}
        self._needs_kernels = needs_kernels

    @contextlib.contextmanager
    def watching(
        self, suite: str, cwd: Path | None, workers: Workers, recorder: Recorder, *, has_work: bool
    ) -> Iterator[Workers]:
        """Yield the workers to run the suite with. A resumed suite with no work left keeps what was seen before."""
        if not has_work and any(loaded.suite == suite for loaded in recorder.run.header.loaded):
            yield workers
            return

        def add_loaded(loaded: Loaded) -> None:
            recorder.add_loaded(loaded)
            if loaded.libraries:
                kernels = ", ".join(loaded.kernel_folders) or f"no folder of {self.path}"
                note(f"{suite} loaded {', '.join(loaded.libraries)}, and read kernels from {kernels}")

        with self.observing(suite, cwd, recorder.add_incident, add_loaded) as (variables, poll):

            def tick() -> None:
                poll()
                workers.tick()

            yield dataclasses.replace(workers, tick=tick, environment={**workers.environment, **variables})

    @contextlib.contextmanager
    def observing(
        self,
        suite: str,
        cwd: Path | None,
        add_incident: Callable[[Incident], None],
        add_loaded: Callable[[Loaded], None],
    ) -> Iterator[tuple[Mapping[str, str], Callable[[], None]]]:
        """Judge what our child processes load. Gives the variables that they need, and a function to call often."""
        with (
            tempfile.TemporaryDirectory(prefix="kp-", ignore_cleanup_errors=True) as logs,
            contextlib.closing(Watch(Path(logs), [*self._folders, *self._real(*self._libraries)])) as watch,
        ):
            judged: set[Path] = set()
            ours: set[Path] = set()

            def judge(*, now: bool = False) -> None:
                watch.poll(now=now)
                for library in sorted(watch.libraries - judged) if len(watch.libraries) > len(judged) else ():
                    judged.add(library)
                    if (name := _library_name(library) or "") in self._libraries:
                        ours.add(real := self._locate(library, name, cwd or Path(), watch))
                        for reason in self._faults(real, name):
                            add_incident(Incident(suite, reason))

            try:
                yield watch.environment, judge
            finally:
                judge(now=True)
        if not ours:
            names = ", ".join(sorted(self._libraries)[:5])
            add_incident(Incident(suite, f"none of the libraries of {self.path} was seen to be loaded ({names})"))
        elif ours <= self._real(*self._libraries) and (reason := self._missing_kernels(watch)):
            add_incident(Incident(suite, reason))
        read = sorted(watch.opened & self._folders)
        for folder in read:
            self._audit(suite, folder, add_incident)
        add_loaded(Loaded(suite, sorted(map(str, ours)), list(map(str, read))))

    def _missing_kernels(self, watch: Watch) -> str | None:
        """Say why the files that a suite read do not show that it ran this prefix's kernels for this chip."""
        if not self._folders:
            return None
        chips = self._setting.chips
        read = {target for file in watch.files_read if (target := self._target_of(file))}
        # A manifest is no kernel. Only where no file has a target in its name does any file count.
        if not read and not (watch.files_read and not any(map(self._target_of, self._kernel_files))):
            if not self._needs_kernels:
                return None
            if watch.missed_some:
                return f"the kernels of {self.path} could not be watched; raise the host's fs.inotify limits"
            return (
                f"it read none of the kernels of {self.path}; "
                "if it needs none, give its step `needs_kernels: false`, or give --needs-no-kernels"
            )
        chip = self._setting.host_target.chip.name
        if read and chip not in ("cpu", "unnamed") and not any(runs_on(target, chip, chips) for target in read):
            return (
                f"the chip is {chip}, and it read kernels only for {', '.join(sorted(read))}; "
                "look for a variable or an old runtime that makes the library choose them"
            )
        return None

    def _target_of(self, file: Path) -> str | None:
        """Return the processor that a file of kernels is for, by its folder or else by its name."""
        name = file.parent.name if file.parent.name.startswith("gfx") else file.name
        target = named_target(name, self._setting.chips, file.parent.name)
        return target and processor(target)

    def _real(self, *names: str) -> set[Path]:
        return {file.resolve() for name in names for file in self._libraries[name]}

    def _locate(self, library: Path, name: str, cwd: Path, watch: Watch) -> Path:
        """Find the file that the loader has logged.

        A relative path starts from a folder that is not known. It counts as ours if ours fits and was opened.
        """
        if library.is_absolute():
            return library.resolve()
        tail = tuple(part for part in library.parts if part != "..")
        fitting = [cwd / library, *(file for file in self._libraries[name] if file.parts[-len(tail) :] == tail)]
        return next((file.resolve() for file in fitting if file.resolve() in watch.opened), library)

    def _faults(self, real: Path, library: str) -> Iterator[str]:
        own = min(self._libraries[library])
        if real not in self._real(library):
            yield f"it loaded {real}, and not {own}; put {own.parent} first in its search path"
        elif not real.is_relative_to(self.path):
            yield f"it loaded {real}, since {own} only links to that; install the build itself there"
        environment: Mapping[str, str] = self._setting.environment
        for name in _OVERRIDES.get(library, ()):
            if environment.get(name) and not Path(environment[name]).resolve().is_relative_to(self.path):
                yield f"{name} points its kernels at {environment[name]}, outside {self.path}; unset it"

    def _audit(self, suite: str, folder: Path, add_incident: Callable[[Incident], None]) -> None:
        try:
            for finding in audit(folder, self._setting.chips, {}).findings:
                first, *rest = finding_lines(finding)
                add_incident(Incident(suite, f"it read kernels that fail their audit: {first}", "\n".join(rest)))
        except KernelproofError as error:
            add_incident(Incident(suite, f"the kernels that it read cannot be audited: {error}"))


def _library_name(path: Path) -> str | None:
    """Return a shared library's name without its version, or None for any other file.

    Many Python packages have a module of one name, so a module's name has that of its folder before it.
    """
    stem, dot, version = path.name.partition(".so")
    if not dot or version[:1] not in ("", "."):
        return None
    return stem if stem.startswith("lib") else f"{path.parent.name}/{stem.partition('.')[0]}"


def _holds_kernels(folder: Path) -> bool:
    """Whether a folder is a Tensile library's `library` folder, or a target's folder in that."""
    root = folder.parent if folder.name.startswith("gfx") else folder
    return root.name == "library" and (
        root != folder or bool(OWNERS.keys() & set(root.parts[-3:])) or any(root.glob("TensileLibrary*"))
    )
