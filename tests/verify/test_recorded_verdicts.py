"""Every planted fault and every correct kernel of `selftest` gets the verdict in `recorded_verdicts.json`.

The record has what does not depend on the data that a seed draws: the outcome, the pass that failed, and the cause.
It is keyed by a mutant's name and then by its problem. Where the data decides between verdicts, it lists each one
that occurs for the seeds 0 to 19.
"""

import json
import re
from pathlib import Path

import pytest

from kernelproof import check
from kernelproof.numerics.formats import FORMATS
from kernelproof.ops import REGISTRY, parse_problem
from kernelproof.verify.selftest import all_mutants

pytestmark = pytest.mark.slow

RECORD = json.loads(Path(__file__).with_name("recorded_verdicts.json").read_text(encoding="utf-8"))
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


def cases():
    """Seed 0 is left to `selftest`, below."""
    for number, mutant in enumerate(all_mutants()):
        for seed in (1, 2) if mutant.fault else (1,):
            yield pytest.param(number, seed, id=f"{mutant.what}-{seed}")


def test_the_record_has_each_mutant_and_no_other():
    recorded = [(name, problem) for name, problems in RECORD.items() for problem in problems]
    assert sorted(recorded) == sorted((each.what, str(parse_problem(each.problem))) for each in all_mutants())


@pytest.mark.parametrize(("number", "seed"), list(cases()))
def test_a_mutant_gets_its_recorded_verdict(number, seed, quiet_numpy):
    mutant = all_mutants()[number]  # A new one, since some kernels keep state between calls.
    verdict = check(mutant.kernel, mutant.problem, repeat=mutant.repeat, seed=seed)
    assert verdict.outcome == ("failed" if mutant.fault else "passed")
    assert recorded_form(mutant.what, verdict) in RECORD[mutant.what][verdict.problem], verdict


def test_selftest_catches_every_kind_and_passes_every_correct_kernel(cli):
    done = cli("selftest", "--json")
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.returncode == 0
    assert {row["fault"] for row in rows} == {f"F{n}" for n in range(1, 25)} | {""}
    for planted in (True, False):
        problems = [parse_problem(row["problem"]) for row in rows if bool(row["fault"]) == planted]
        assert {problem.name for problem in problems} == set(REGISTRY)
        assert {problem.fields()["dtype"] for problem in problems} >= set(FORMATS) - {"f64", "i8", "i32"}
    assert not any("raised" in row["diagnosis"] or "inconclusive" in row["diagnosis"] for row in rows)
    assert all(row["verdicts"]["kernelproof"] == ("caught" if row["fault"] else "passes") for row in rows)
    for peer in ("assert_close", "allclose 1e-2", "2x baseline", "calc_diff"):
        assert {"caught", "MISSED", "passes"} <= {row["verdicts"][peer] for row in rows}
    for row in filter(lambda row: row["fault"], rows):
        # A row's diagnosis is the cause or, if there is none, the reason.
        diagnosis, forms = masked(row["what"], row["diagnosis"]), RECORD[row["what"]][row["problem"]]
        assert any(
            diagnosis == form["cause"] if form["cause"] else f"in the {form['pass']} pass" in diagnosis
            for form in forms
        ), row
