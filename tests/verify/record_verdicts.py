"""The verdict that each planted fault and each correct kernel of `selftest` gets. `make verdicts` runs this script.

The record has what does not depend on the data that a seed draws: the outcome, the pass that failed, and the cause.
It is keyed by a mutant's name and then by its problem. Where the data decides between verdicts, it lists each one
that occurs for the seeds 0 to 19.

The script records only the mutants that the record lacks, so that it hides no change in the verdict of another. To
record one anew, delete its entry.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np

from kernelproof import check
from kernelproof.ops import parse_problem
from kernelproof.verify.selftest import all_mutants

RECORD_FILE = Path(__file__).with_name("recorded_verdicts.json")
SEEDS = range(20)
# The parts of a cause that change with the data, by the mutant's name. All its other numbers must hold.
MASKS = {
    "1 term of 32,768 added twice": r"(?<=missing: k = )\d+",  # Its partner, with which it cancels.
    "a row offset wraps around": r"(?<=results of ).*",
    "a race in 1 run of 3": r"(?<=gave )[\d,]+(?=, )",
    "large sums that cancel": r"(?<=only )\d+",
    "shifted by one column": r"(?<=column )\d+|(?<=results of ).*",
}


def masked(name, cause):
    return re.sub(MASKS[name], "#", cause) if cause and name in MASKS else cause


def recorded_form(name, verdict):
    """A kernel that only writes where it must not has no failing pass, and its reason stands for the cause."""
    failed_pass = re.search(r"in the (\w+) pass", verdict.reason)
    cause = verdict.cause if failed_pass or verdict.passed else verdict.cause or verdict.reason
    return {"outcome": verdict.outcome, "pass": failed_pass and failed_pass[1], "cause": masked(name, cause)}


def read_record():
    return json.loads(RECORD_FILE.read_text(encoding="utf-8"))


def verdict_of(number, seed):
    mutant = all_mutants()[number]  # A new one, since some kernels keep state between calls.
    with np.errstate(all="ignore"):
        return check(mutant.kernel, mutant.problem, repeat=mutant.repeat, seed=seed)


def updated(old):
    """The record of today's mutants, with the old entries in their old order."""
    mutants = {(each.what, str(parse_problem(each.problem))): number for number, each in enumerate(all_mutants())}
    kept = [(name, problem) for name, problems in old.items() for problem in problems if (name, problem) in mutants]
    record = {}
    for name, problem in dict.fromkeys([*kept, *mutants]):
        forms = old.get(name, {}).get(problem) or _new_forms(mutants[name, problem])
        record.setdefault(name, {})[problem] = forms
    return record


def _new_forms(number):
    mutant, forms = all_mutants()[number], []
    due = "failed" if mutant.fault else "passed"
    for seed in SEEDS:
        verdict = verdict_of(number, seed)
        if verdict.outcome != due:
            sys.exit(f"nothing was recorded, since {mutant.what!r} must have {due} with seed={seed}:\n{verdict}")
        if (form := recorded_form(mutant.what, verdict)) not in forms:
            print(f"{mutant.what}: {_one_line(form)}")
            forms.append(form)
    return forms


def as_text(record):
    """JSON with one verdict on each line."""
    indented = json.dumps(record, indent=2, ensure_ascii=False)
    return re.sub(r'(?s)\{\s+"outcome":.*?\n {6}\}', lambda found: _one_line(json.loads(found[0])), indented) + "\n"


def _one_line(form):
    return json.dumps(form, ensure_ascii=False)


if __name__ == "__main__":
    RECORD_FILE.write_text(as_text(updated(read_record())), encoding="utf-8")
