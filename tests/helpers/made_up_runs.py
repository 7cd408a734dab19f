"""Runs that no program made, and their reports."""

import contextlib
import datetime
import json

from kernelproof.report.reporting import build_report, render
from kernelproof.results.history import remembered
from kernelproof.results.journal import Journal, Run, RunHeader, read_run
from kernelproof.results.outcome import Incident, Outcome, Result
from kernelproof.results.steps import STEP, Conclusion, JobRecord, StepRecord

NOW = datetime.datetime(2026, 3, 20, 2, tzinfo=datetime.UTC)
HOSTILE = [
    "</script><script>window.hit=1</script><img src=x onerror='window.hit=1'>",
    "<!-- <script>",
    "``` `x` **bold** [link](http://example.com) @octocat #1 \\| a | b \\",
    "=cmd|' /C calc'!A0",
    "::error::planted",
    "x\n::error::planted\r::stop-commands::x\n```\n# title ##[error]planted",
    "\x00\x1b[2J\ufffe\u202e]]>&amp;\"'",
]


def a_run(tests, *, days_ago=0, steps=None, cancelled=False, incidents=(), unreached=()):
    """`tests` is Results, or the outcome of each test of the suite `unit`."""
    if isinstance(tests, dict):
        tests = [Result("unit", name, Outcome(outcome)) for name, outcome in tests.items()]
    plan = {"unit": list(unreached)} if unreached else {}
    for each in tests:
        plan.setdefault(each.suite, []).append(each.id)
    records = [StepRecord(name, Conclusion(end), suites=[name] * (name in plan)) for name, end in (steps or {}).items()]
    job = JobRecord(name="nightly", steps=records, cancelled=cancelled) if steps else None
    started = (NOW - datetime.timedelta(days=days_ago)).isoformat()
    header = RunHeader(started=started, target=None, versions={}, seed=0, plan_digest="", suites=[], job=job)
    return Run(header, plan, tests, list(incidents))


def saved(run, folder):
    with contextlib.closing(Journal(folder)) as journal:
        journal.write(run)
    return folder


def report_of(run, previous=None, history=None, **options):
    previous = previous and remembered(read_run(previous), previous, options.get("secrets"))
    return build_report(run, previous=previous, history=history, **options)


def fields(*arguments, **options):
    return json.loads(render(report_of(*arguments, **options), "json"))


BUILD_FAILED = [Result("build", STEP, Outcome.FAILED, "exit code 2", "no hipcc"), Result("unit", STEP, Outcome.NOT_RUN)]


def hostile_report(folder):
    tests = [
        Result(
            text,
            text,
            Outcome.FAILED,
            text,
            text,
            symptom=text,
            triage=text,
            rerun=text,
            duration_s=1,
            variants={text: text},
        )
        for text in HOSTILE
    ]
    tests += [Result(f"{text}2", STEP, Outcome.FAILED, text, text) for text in HOSTILE]
    run = a_run(tests, steps=dict.fromkeys(HOSTILE, "failure"), incidents=[Incident(t, t, t) for t in HOSTILE])
    job = run.header.job
    job = JobRecord(name=HOSTILE[0], steps=job.steps, branch=HOSTILE[2], run_url="javascript:hit", warnings=HOSTILE)
    header = RunHeader(
        started=run.header.started, target=HOSTILE[5], versions={}, seed=0, plan_digest="", suites=[], job=job
    )
    previous = saved(a_run(dict.fromkeys(HOSTILE, "failed"), days_ago=1), folder)
    return report_of(Run(header, run.plan, run.results, run.incidents), previous)
