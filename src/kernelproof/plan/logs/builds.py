"""The lines with which a log or a tuning file says which build of hipBLASLt its solution indexes are from."""

import re

from kernelproof.backends.blaslt.hip import version_text
from kernelproof.plan.case import Case

_TUNABLEOP = re.compile(r"""validator[\s,;"']+hipblaslt_version[\s,;"']+(\d{1,9})(?:-([\w.-]{0,80}))?""", re.IGNORECASE)
_BANNER = re.compile(r"hipBLASLt version: *(\d{1,9})\b")  # hipblaslt-bench prints this, and then the revision.
_BANNER_REVISION = re.compile(r"hipBLASLt git version: *([\w.-]{1,80})")
_TUNING_FILE = re.compile(r"""^["']?Git Version: *([0-9a-f]{7}[\w.-]{0,80})""")  # HIPBLASLT_TUNING_FILE starts so.


class LatestBuild:
    """Such a line holds for the lines below it."""

    def __init__(self) -> None:
        self._number: int | None = None
        self._revision = ""

    def read(self, line: str) -> None:
        if "version" not in line.lower():
            return
        if found := _TUNABLEOP.search(line):
            self._number, self._revision = int(found[1]), found[2] or ""
        elif found := _BANNER.search(line):
            self._number, self._revision = int(found[1]), ""
        elif found := _BANNER_REVISION.search(line):
            self._revision = found[1]
        elif found := _TUNING_FILE.search(line):
            self._number, self._revision = None, found[1]

    def noted_in(self, case: Case) -> Case:
        build = version_text(self._number, self._revision)
        if build and (solution := case.solution) and solution.belongs_to("hipblaslt"):
            return case._replace(build=build)
        return case
