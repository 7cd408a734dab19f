"""Which kernel a built hipBLASLt would pick for each case, as its own heuristic says on a stand-in for the chip.

Each chip is asked about in a process of its own: `python -m kernelproof.plan.heuristic QUESTION.json ANSWERS.json`.
"""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kernelproof.backends.blaslt.hip_files import KERNELS_VARIABLE
from kernelproof.backends.blaslt.hip_heuristic import Answer, Answers, Question, answer
from kernelproof.binaries.files import read_file
from kernelproof.errors import KernelproofError, SetupError
from kernelproof.plan.case import Case
from kernelproof.processes import describe_exit
from kernelproof.standin.runtime import usual_compute_units
from kernelproof.targets.chip import Target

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
    """Ask the library about each case. Raise SetupError, with what is missing, if that cannot be done here."""
    chip = target.chip
    compute_units = compute_units or usual_compute_units(chip.name)
    features = target.features or "".join(text for name, text in _USUAL_FEATURES.items() if name in chip.features)
    asked = {case.id: (case.id.partition("#")[0], _solution_name(case)) for case in cases}
    problems = list(dict.fromkeys(asked.values()))
    found = _in_a_process(Question(str(library), chip, features, compute_units, problems))
    answers = dict(zip(problems, found.answers, strict=True))
    by_case = {name: answers[each] for name, each in asked.items()}
    for case in cases:
        if reason := case.other_build(found.version):
            by_case[case.id] = Answer(reason=reason)
    return Choices(found.version, compute_units, by_case, found.kernels)


def _solution_name(case: Case) -> str:
    solution = case.solution
    return solution.variant if solution and solution.belongs_to("hipblaslt") else ""


def _in_a_process(question: Question) -> Answers:
    folder = Path(question.library).parent
    # An unpacked system, such as that of a newer distribution, brings the C library that its hipBLASLt needs.
    loader = next(folder.glob("ld-linux*.so*"), None)
    command = [str(loader), "--library-path", str(folder)] if loader else []
    command += [sys.executable, "-P", "-m", __name__]
    # The library is to use the kernels that were installed with it, as it does on the chip.
    environment = {name: value for name, value in os.environ.items() if name != KERNELS_VARIABLE}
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


@functools.cache
def _kernels_in(path: Path) -> frozenset[str]:
    """A damaged file has none."""
    return frozenset(kernel.name for each in read_file(path, {}).objects for kernel in each.kernels)


def main() -> None:
    question_path, answers_path = map(Path, sys.argv[1:])
    try:
        answers = answer(msgspec.json.decode(question_path.read_bytes(), type=Question), _kernels_in)
    except KernelproofError as error:
        sys.exit(str(error))
    answers_path.write_bytes(msgspec.json.encode(answers))


if __name__ == "__main__":
    main()
