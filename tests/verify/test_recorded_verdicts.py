"""Every planted fault and every correct kernel of `selftest` gets the verdict in `recorded_verdicts.json`."""

import dataclasses
import json

import pytest
import record_verdicts
from record_verdicts import masked, read_record, recorded_form, verdict_of

from kernelproof.numerics.formats import FORMATS
from kernelproof.ops import REGISTRY, parse_problem
from kernelproof.verify.selftest import all_mutants

pytestmark = pytest.mark.slow

RECORD = read_record()
MUTANTS = all_mutants()


def cases():
    """Seed 0 is left to `selftest`, below."""
    for number, mutant in enumerate(MUTANTS):
        for seed in (1, 2) if mutant.fault else (1,):
            yield pytest.param(number, seed, id=f"{mutant.problem.partition(':')[0]}-{mutant.what}-{seed}")


def test_the_record_has_each_mutant_and_no_other():
    recorded = [(name, problem) for name, problems in RECORD.items() for problem in problems]
    today = [(each.what, str(parse_problem(each.problem))) for each in MUTANTS]
    assert len(set(today)) == len(today), "two mutants have the same name and the same problem; rename one"
    assert set(recorded) == set(today), "run `make verdicts`"


def test_the_script_records_a_new_mutant_and_forgets_one_that_is_gone(monkeypatch):
    monkeypatch.setattr(record_verdicts, "SEEDS", range(2))
    old = {name: problems for name, problems in RECORD.items() if name != "8 terms lost"}
    new = record_verdicts.updated(old | {"gone": RECORD["8 terms lost"]})
    assert json.loads(record_verdicts.as_text(new)) == RECORD


def test_the_script_refuses_to_record_a_fault_that_is_missed(monkeypatch):
    harmless = dataclasses.replace(MUTANTS[-1], fault="F1", what="no fault at all")
    monkeypatch.setattr(record_verdicts, "all_mutants", lambda: [harmless])
    with pytest.raises(SystemExit, match="'no fault at all' must have failed with seed=0"):
        record_verdicts.updated({})


@pytest.mark.parametrize(("number", "seed"), list(cases()))
def test_a_mutant_gets_its_recorded_verdict(number, seed):
    mutant, verdict = MUTANTS[number], verdict_of(number, seed)
    assert verdict.outcome == ("failed" if mutant.fault else "passed"), verdict
    assert verdict.problem in RECORD.get(mutant.what, ()), "run `make verdicts`"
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
