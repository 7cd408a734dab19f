"""Write the command that reruns a failed test, as a line that a person can paste into a shell."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

_SECRET_NAME = re.compile(
    r"TOKEN|SECRET|PASS(?:W|PHRASE)|CREDENTIAL|AUTH|WEBHOOK|KEY|LICENSE|(?:^|_)PAT$", re.IGNORECASE
)
_SHELL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")  # A shell would take any other for a command.
_IN_A_VERDICT = re.compile(r"(?<=\n  rerun   )kernelproof run .*\Z")
_REFERENCE = re.compile(r"(\$\{\w+\})")


@dataclass(frozen=True, slots=True)
class RerunCommand:
    """What a driver knows of the command."""

    words: Sequence[str]
    cwd: Path | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    worker_flags: Sequence[str] = ()  # They follow the words, and say how a worker for kernel cases is set up.


@dataclass(frozen=True, slots=True)
class RerunSetting:
    """What the run adds to every command."""

    variables: Sequence[tuple[str, str]] = ()  # As the user wrote them. `${NAME}` is left for the shell to fill in.
    cwd: str = "."  # From the folder that the user runs the command in.

    def shell_line(self, command: RerunCommand, overrides: Iterable[tuple[str, str]] = ()) -> str:
        """Write the line. `overrides` are the variables of a rule."""
        values = [(name, value, _quoted(value)) for name, value in self.variables]
        values += [(name, value, shlex.quote(value)) for name, value in (*overrides, *command.variables.items())]
        assignments, for_env = [], []
        for name, value, quoted in values:
            may_be_secret = _SECRET_NAME.search(name) or "://" in value  # Reports are shared.
            if _SHELL_NAME.fullmatch(name):
                assignments.append(f'{name}="${name}"' if may_be_secret else f"{name}={quoted}")
            elif not may_be_secret:
                for_env.append(f"{name}={value}")
        words = [*command.words, *command.worker_flags]
        if for_env:
            words = ["env", "--", *for_env, *words]
        line = " ".join([*assignments, shlex.join(words)])
        folder = Path(self.cwd, command.cwd or "")
        return line if folder == Path() else f"cd {_quoted(str(folder))} && {line}"

    def completed(self, verdict: str, command: RerunCommand, overrides: Iterable[tuple[str, str]] = ()) -> str:
        """Add the run's folder, variables and worker flags to the command that ends the text of a kernel's verdict.

        The worker that wrote the text knows none of those. Its own words stay, since they name the failing variant.
        """
        return _IN_A_VERDICT.sub(
            lambda found: self.shell_line(replace(command, words=shlex.split(found[0])), overrides), verdict
        )


def _quoted(text: str) -> str:
    """Quote a text for the shell, but for each `${NAME}` in it."""
    parts = filter(None, _REFERENCE.split(text))
    return "".join(f'"{part}"' if _REFERENCE.fullmatch(part) else shlex.quote(part) for part in parts)
