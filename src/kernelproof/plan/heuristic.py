"""Which kernel a built hipBLASLt would pick for each case, as its own heuristic says on a stand-in for the chip."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kernelproof.backends.blaslt import hip_heuristic
from kernelproof.backends.blaslt.hip_heuristic import Answer, Answers, Question
from kernelproof.errors import SetupError
from kernelproof.plan.case import Case
from kernelproof.processes import describe_exit
from kernelproof.targets.chip import Target

# Those of MI100, MI210 and MI250, MI300X, and MI350X and MI355X. The library has kernels for particular counts.
_COMPUTE_UNITS = {"gfx908": 120, "gfx90a": 104, "gfx942": 304, "gfx950": 256}
_USUAL_COMPUTE_UNITS = 64
_USUAL_FEATURES = {"sramecc": ":sramecc+", "xnack": ":xnack-"}
_START_S, _EACH_PROBLEM_S = 600, 0.5  # Only a library that hangs takes longer.


@dataclass(frozen=True, slots=True)
class Choices:
    """What the library answered for one chip."""

    version: str
    compute_units: int
    by_case: dict[str, Answer]  # By id.
    kernels: dict[int, str]  # By the solution's index.


def ask_heuristic(library: Path, target: Target, cases: Sequence[Case], compute_units: int | None) -> Choices:
    """Raise SetupError, with what is missing, if the library cannot be asked on this machine."""
    chip = target.chip
    compute_units = compute_units or _COMPUTE_UNITS.get(chip.name, _USUAL_COMPUTE_UNITS)
    features = target.features or "".join(text for name, text in _USUAL_FEATURES.items() if name in chip.features)
    asked = {case.id: (case.id.partition("#")[0], _index_of(case)) for case in cases}
    problems = list(dict.fromkeys(asked.values()))
    found = _in_a_process(Question(str(library), _runtime_of(library), chip, features, compute_units, problems))
    answers = dict(zip(problems, found.answers, strict=True))
    return Choices(found.version, compute_units, {name: answers[each] for name, each in asked.items()}, found.kernels)


def _index_of(case: Case) -> int | None:
    solution = case.solution
    if solution and solution.library == "hipblaslt" and re.fullmatch(r"-?[0-9]{1,18}", solution.index):
        return int(solution.index)
    return None


def _runtime_of(library: Path) -> str:
    """The soname under which the library asks for the HIP runtime."""
    try:
        found = re.search(rb"\0(libamdhip64\.so[.0-9]*)\0", library.read_bytes())
    except OSError as error:
        raise SetupError(f"{library} cannot be read: {error.strerror}") from None
    if not found:
        raise SetupError(f"{library} does not link against libamdhip64, for which the stand-in would stand")
    return found[1].decode()


def _in_a_process(question: Question) -> Answers:
    folder = Path(question.library).parent
    # An unpacked system, such as that of a newer distribution, brings the C library that its hipBLASLt needs.
    loader = next(folder.glob("ld-linux*.so*"), None)
    command = [str(loader), "--library-path", str(folder)] if loader else []
    command += [sys.executable, "-P", "-m", hip_heuristic.__name__]
    # The library is to use the kernels that were installed with it, as it does on the chip.
    environment = {name: value for name, value in os.environ.items() if name != "HIPBLASLT_TENSILE_LIBPATH"}
    limit_s = _START_S + _EACH_PROBLEM_S * len(question.problems)
    try:
        with tempfile.TemporaryDirectory(prefix="kp-") as work:
            asked, answered = Path(work, "question.json"), Path(work, "answers.json")
            asked.write_bytes(msgspec.json.encode(question))
            done = subprocess.run(
                [*command, asked, answered], env=environment, capture_output=True, timeout=limit_s, check=False
            )
            if answered.exists():
                return msgspec.json.decode(answered.read_bytes(), type=Answers)
    except subprocess.TimeoutExpired:
        raise SetupError(f"it gave no answer in {limit_s:,.0f} s") from None
    except OSError as error:
        raise SetupError(f"the process that asks it cannot be started: {error}") from None
    last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if done.returncode > 0 and last_words:
        raise SetupError(last_words)
    # The library crashes if a file that its index names is not there.
    ending = f"its process ended with {describe_exit(done.returncode)}"
    raise SetupError("; ".join(filter(None, (last_words, ending, "`kernelproof audit` says if it lacks files"))))
