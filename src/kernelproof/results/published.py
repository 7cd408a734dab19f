"""A scrubbed run that still says what each suite ran on."""

from msgspec.structs import replace

from kernelproof.results.journal import Run, Suite, describing
from kernelproof.results.scrubbed import scrubbed
from kernelproof.scrub.fields import Secrets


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
        )
        for suite in run.header.suites
        if suite.name in safe_names
    ]
    return Run(
        describing(replace(safe.header, origin=None), safe.plan, suites), safe.plan, safe.results, safe.incidents
    )
