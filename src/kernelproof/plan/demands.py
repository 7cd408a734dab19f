"""How thoroughly a line asks to be checked, beside its problem."""

import re
from dataclasses import dataclass
from typing import Self

from kernelproof.errors import InputError

_TAG = re.compile(r"[^#]*[^#\s]#(\S+)")
_WORD = re.compile(r"(?:^|[,/])(solutions|repeat|require)=([^,/~]*)")
_COUNT = re.compile(r"[1-9][0-9]{0,8}")
_REQUIREMENTS = ("graph", "deterministic", "address-carry")  # Those that other projects' tests ask for.


@dataclass(frozen=True, slots=True)
class Demands:
    """Like a `Solution`, they are a part of a case's id, so an id alone repeats a case. They add to a run's flags."""

    solutions: str = ""  # How many variants, or all.
    repeat: int = 1
    require: tuple[str, ...] = ()

    @classmethod
    def of(cls, case_id: str) -> Self:
        tag = _TAG.match(case_id)
        words = dict(_WORD.findall(tag[1])) if tag else {}
        for key, value in words.items():
            if key == "require" and not set(value.split("+")) <= set(_REQUIREMENTS):
                raise InputError(
                    f"require={value[:80]}: after the # of a case, require takes only {', '.join(_REQUIREMENTS)}; "
                    "for any other, use --require"
                )
            if key != "require" and not _COUNT.fullmatch(value) and (key, value) != ("solutions", "all"):
                raise InputError(f"{key}={value[:80]}: expected a whole number from 1")
        require = words["require"].split("+") if "require" in words else []
        return cls(words.get("solutions", ""), int(words.get("repeat", 1)), tuple(require))

    @property
    def tag(self) -> str:
        words = {
            "solutions": self.solutions,
            "repeat": self.repeat if self.repeat > 1 else "",
            "require": "+".join(self.require),
        }
        return ",".join(f"{key}={value}" for key, value in words.items() if value)

    def added_to(self, case_id: str) -> str:
        if not self.tag:
            return case_id
        return f"{case_id}{',' if '#' in case_id else '#'}{self.tag}"


def solutions_for(requested: str) -> str:
    """Read hipBLASLt's count of requested solutions. Below 0 it asks for all, and 1 is what any check gives."""
    if not re.fullmatch(r"-?[0-9]{1,10}", requested):
        raise InputError(f"{requested[:80]} solutions are requested; give a whole number")
    count = int(requested)
    return "all" if count < 0 or count >= 10**9 else str(count) if count > 1 else ""
