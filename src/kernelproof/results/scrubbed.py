"""Scrub a run field by field, since its files would not survive the filter for logs."""

import collections
import re

from msgspec.structs import replace

from kernelproof.results.journal import Loaded, Run, Suite, describing
from kernelproof.results.outcome import Incident, Result
from kernelproof.results.steps import JobRecord, StepRecord
from kernelproof.scrub.fields import Secrets

_LETTER = re.compile("[A-Za-z]")
_CAUSE = re.compile(r"^  cause   (.+)", re.MULTILINE)


def published(run: Run, secrets: Secrets) -> Run:
    """Scrub the run, and keep of each suite's settings only its backend, device and target."""
    safe = scrubbed(run, secrets)
    safe_names = dict(zip(run.plan, safe.plan, strict=True))
    # A digest would confirm a guess at a secret. A scrubbed job makes its own from scrubbed text.
    keeps_selection = bool(run.header.job and run.header.job.scrubbed)
    suites = [
        Suite(
            safe_names[suite.name],
            suite.tests,
            plan_digest="",
            settings={key: secrets.name(value) for key, value in suite.backend_settings.items()},
            selection=suite.selection if keeps_selection else "",
            min_tests=suite.min_tests,
            is_search=suite.is_search,
        )
        for suite in run.header.suites
        if suite.name in safe_names
    ]
    origin = run.header.origin and replace(run.header.origin, programs_digest="")
    header = describing(replace(safe.header, origin=origin), safe.plan, suites)
    return Run(header, safe.plan, safe.results, safe.incidents)


def scrubbed(run: Run, secrets: Secrets) -> Run:
    """Build the run anew from the fields that are known to be safe, so that a new field is left out."""
    text, header = secrets.text, run.header
    suites = _distinct([*run.plan, *(incident.suite for incident in run.incidents)], secrets)
    tests = {suite: _distinct(names, secrets) for suite, names in run.plan.items()}
    plan = {suites[suite]: list(names.values()) for suite, names in tests.items()}
    results = [
        Result(
            *(
                suites[result.suite],
                tests[result.suite][result.id],
                result.outcome,
                _reason(result, secrets),
                text(result.detail),
            ),
            source=secrets.name(result.source),
            triage=_text_around_ids(result.triage, result, secrets),
            culprits=result.culprits and secrets.names(result.culprits),
            rerun=_rerun(result, secrets),
            expected=result.expected,
            rule=secrets.name(result.rule),
            symptom=text(result.symptom),
            declaration=text(result.declaration),
            picture=result.picture,
            on_base=result.on_base,
        )
        for result in run.results
    ]
    return Run(
        replace(
            describing(header, plan),
            target=header.target and secrets.name(header.target),
            versions={secrets.name(name): secrets.name(version) for name, version in header.versions.items()},
            build_digest="",
            loaded=[
                Loaded(suites[loaded.suite], list(map(text, loaded.libraries)), list(map(text, loaded.kernel_folders)))
                for loaded in header.loaded
            ],
            job=header.job and _job(header.job, suites, secrets),
        ),
        plan,
        results,
        [Incident(suites[incident.suite], text(incident.reason), text(incident.detail)) for incident in run.incidents],
    )


def _secret_ids(result: Result, secrets: Secrets) -> dict[str, str]:
    """Return the scrubbed form of each id, of a test and its culprits, that has a secret in it."""
    ids = [result.id, *(result.culprits or ())]
    return {test: safe for test, safe in zip(ids, secrets.names(ids), strict=True) if safe != test}


def _rerun(result: Result, secrets: Secrets) -> str:
    """Scrub a test's command. One for a secret id is left out, since its escapes may hide the id from a pattern."""
    if not result.rerun or _secret_ids(result, secrets):
        return ""
    return _text_around_ids(result.rerun, result, secrets)


def _text_around_ids(text: str, result: Result, secrets: Secrets) -> str:
    """Scrub a text in which the ids of the test and of its culprits lose only what any test's name loses."""
    ids = [test for test in (result.id, *(result.culprits or ())) if _LETTER.search(test) and test in text]
    if not ids:
        return secrets.text(text)
    safe_ids = _secret_ids(result, secrets)
    # The filter for names goes first. Then a word stands in for each id that it has left whole.
    marks = {test: f"kernelproofid{'x' * number}z" for number, test in enumerate(ids)}
    longest_first = "|".join(map(re.escape, sorted(ids, key=len, reverse=True)))
    text = secrets.text(
        re.sub(rf"(?<![\w.])(?:{longest_first})(?![\w.])", lambda found: marks[found[0]], secrets.name(text))
    )
    for test, mark in marks.items():
        text = text.replace(mark, safe_ids.get(test, test))
    return text


def _reason(result: Result, secrets: Secrets) -> str:
    """Scrub a reason. That of a kernel ends with its cause, which the filter knows only by its label in the verdict."""
    labelled = _CAUSE.search(result.detail) if result.symptom else None
    if not labelled or not (cause := _CAUSE.match(secrets.text(labelled[0]))):
        return secrets.text(result.reason)
    return cause[1].join(map(secrets.text, result.reason.split(labelled[1])))


def _job(job: JobRecord, suites: dict[str, str], secrets: Secrets) -> JobRecord:
    steps = [
        StepRecord(
            secrets.name(step.name),
            step.conclusion,
            secrets.text(step.reason),
            [suites[suite] for suite in step.suites],
            split=step.split and replace(step.split, plan_digest=""),
        )
        for step in job.steps
    ]
    return JobRecord(
        name=secrets.name(job.name),
        steps=steps,
        left_out=secrets.names(job.left_out),
        cancelled=job.cancelled,
        scrubbed=True,
        is_partial=job.is_partial,
        has_keyword=job.has_keyword,
        commit=job.commit,
        uncommitted=job.uncommitted,
        bases=job.bases,
        digest=job.digest,
        branch=secrets.name(job.branch),
        run_url=job.run_url if secrets.allows_link(job.run_url) else "",
        warnings=list(map(secrets.text, job.warnings)),
    )


def _distinct(names: list[str], secrets: Secrets) -> dict[str, str]:
    """Map each name to its scrubbed form. Two names that differ only in a secret stay two."""
    names, seen = list(dict.fromkeys(names)), collections.Counter[str]()
    found = {}
    for name, safe in zip(names, secrets.names(names), strict=True):
        seen[safe] += 1
        found[name] = safe if seen[safe] == 1 else f"{safe}~{seen[safe]}"
    return found
