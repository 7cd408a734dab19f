"""The tests of a command, from the XML files that it names."""

import glob
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from kernelproof.errors import InputError
from kernelproof.results.outcome import Incident, Result
from kernelproof.results.xml_reports import read_xml


class ResultFiles:
    """Made before the command runs. A file is fresh if it has changed since, whatever any clock says."""

    def __init__(self, patterns: Sequence[str], folder: Path) -> None:
        self._patterns, self._folder = patterns, folder
        self._before = {name: self._stamp(name) for pattern in patterns for name in self._matches(pattern)}

    def read(self, suite: str) -> tuple[list[Result], list[Incident]]:
        results: dict[str, Result] = {}
        matches = {pattern: self._matches(pattern) for pattern in self._patterns}
        incidents = [Incident(suite, f"it wrote no {pattern}") for pattern, names in matches.items() if not names]
        for name in dict.fromkeys(name for names in matches.values() for name in names):
            if self._before.get(name) == self._stamp(name):
                incidents.append(Incident(suite, f"{name} is stale: it was there before, and was not written again"))
                continue
            try:
                found, troubles = read_xml(self._folder / name, suite)
            except InputError as error:
                found, troubles = [], [Incident(suite, str(error).replace(str(self._folder / name), name))]
            incidents += troubles or [Incident(suite, f"{name} holds no tests")] * (not found)
            for result in found:  # Two of tox's environments may run one test.
                test = f"{result.id} [{name}]" if result.id in results else result.id
                results[test] = replace(result, id=test, source=name)
        return list(results.values()), incidents

    def _matches(self, pattern: str) -> list[str]:
        names = glob.glob(pattern, root_dir=self._folder, recursive=True, include_hidden=True)  # noqa: PTH207  It may be absolute.
        return sorted(name for name in names if (self._folder / name).is_file())

    def _stamp(self, name: str) -> tuple[int, int, int]:
        status = (self._folder / name).stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
