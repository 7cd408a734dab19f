"""The marks of a config, and what they do on a chip."""

import re
from dataclasses import dataclass
from pathlib import Path

from kernelproof.config.yaml_nodes import Node
from kernelproof.plan.case import Effect, Fate, Origin
from kernelproof.plan.formats import File
from kernelproof.targets.chip import Target

CHIP_MARK = re.compile(r"(skip|xfail)-(gfx.+)")
_TESTS_FOLDER = "Tests"


@dataclass(frozen=True, slots=True)
class Mark:
    name: str
    source: str
    comment: str = ""


def relative_path(file: File) -> Path:
    """From upstream's folder of tests if it is in one, since the folders below that are marks."""
    path = file.path.absolute()
    root = next((folder for folder in path.parents if folder.name == _TESTS_FOLDER), file.root.absolute())
    return path.relative_to(root)


def read_marks(file: File, root: Node) -> tuple[Mark, ...]:
    lines, marks = file.text.split("\n"), root.get("TestParameters").get("marks")
    return (
        *(Mark(folder, f"{file.path}:1") for folder in relative_path(file).parent.parts),
        *(
            Mark(str(node.value), f"{file.path}:{node.line}", lines[node.line - 1].partition(" #")[2].strip())
            for node in marks.items
        ),
    )


@dataclass(frozen=True, kw_only=True)
class Config(Origin):
    marks: tuple[Mark, ...]

    def fate(self, target: Target) -> Fate | None:
        chip = target.chip
        names = (chip.name, *chip.old_names) if chip.vendor == "amd" else ()
        simulated = ["ffm_fail"] if target.simulator and chip.base_name == "gfx1250" else []
        if fate := self._marked([f"skip-{name}" for name in names], Effect.ABSENT, "skip-mark"):
            return fate
        if "disabled" in self.name:
            return Fate(Effect.SKIP, "disabled", "its path has `disabled` in it", self.source)
        if word := next((word for word in ("xfail", "wip") if word in self.name), None):
            return Fate(Effect.MAY_FAIL, "xfail-mark", f"its path has `{word}` in it", self.source)
        return self._marked(["skip"], Effect.SKIP, "disabled") or self._marked(
            [*(f"xfail-{name}" for name in names), *simulated, "xfail"], Effect.MAY_FAIL, "xfail-mark"
        )

    def facts(self) -> dict[str, str | list[str]]:
        return {"marks": [mark.name for mark in self.marks]}

    def _marked(self, names: list[str], effect: Effect, code: str) -> Fate | None:
        for mark in self.marks:
            if mark.name in names:
                reason = f"it is marked {mark.name}" + (f" ({mark.comment})" if mark.comment else "")
                return Fate(effect, code, reason, mark.source)
        return None
