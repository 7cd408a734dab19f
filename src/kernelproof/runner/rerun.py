"""Write the command that reruns a failed test, as a line that a person can paste into a shell."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_SECRET_NAME = re.compile(
    r"TOKEN|SECRET|PASS(?:W|PHRASE)|CREDENTIAL|AUTH|WEBHOOK|KEY|LICENSE|(?:^|_)PAT$", re.IGNORECASE
)
_REFERENCE = re.compile(r"(\$\{\w+\})")


@dataclass(frozen=True, slots=True)
class RerunCommand:
    """What a driver knows of the command."""

    words: Sequence[str]
    cwd: Path | None = None
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class RerunSetting:
    """What the run adds to every command."""

    variables: Sequence[tuple[str, str]] = ()  # As the user wrote them. `${NAME}` is left for the shell to fill in.
    cwd: str = "."  # From the folder that the user runs the command in.

    def shell_line(self, command: RerunCommand, overrides: Iterable[tuple[str, str]] = ()) -> str:
        """Write the line. `overrides` are the variables of a rule."""
        variables = [*self.variables, *overrides, *command.variables.items()]
        line = " ".join([*(_assignment(*variable) for variable in variables), shlex.join(command.words)])
        folder = Path(self.cwd, command.cwd or "")
        return line if folder == Path() else f"cd {_quoted(str(folder))} && {line}"


def _assignment(name: str, value: str) -> str:
    """Write NAME=VALUE. Reports are shared, so what may be a secret is left for the shell to fill in."""
    if _SECRET_NAME.search(name) or "://" in value:
        return f'{name}="${name}"'
    return f"{name}={_quoted(value)}"


def _quoted(text: str) -> str:
    """Quote a text for the shell, but for each `${NAME}` in it."""
    parts = filter(None, _REFERENCE.split(text))
    return "".join(f'"{part}"' if _REFERENCE.fullmatch(part) else shlex.quote(part) for part in parts)
