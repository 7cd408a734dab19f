"""The run folder that a job has when the user names none. Each run replaces the one before."""

import contextlib
import datetime
import shutil
from pathlib import Path

from kernelproof.config.job import DEFAULT_FILE
from kernelproof.results.journal import HEADER_FILE, Journal, Run, RunHeader, describing
from kernelproof.results.outcome import Outcome, Result
from kernelproof.results.steps import STEP, Conclusion, JobRecord, StepRecord

REPORTS = {"html": "report.html", "json": "report.json", "junit": "junit.xml"}
_YAML = (".yaml", ".yml")
_START = "(start)"
# It quotes no error, since the job's scrub patterns are in a file that may not have been read.
_NOT_STARTED = "the job did not start; run it with --dry-run to see why"


def own_folder(job_file: Path) -> Path:
    return job_file.parent / ".kernelproof" / job_file.stem


def clear_outputs(folder: Path) -> None:
    """Remove an earlier run's reports and logs."""
    with contextlib.suppress(OSError):
        (folder.parent / ".gitignore").write_text("*\n")
        for name in REPORTS.values():
            (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder / "logs", ignore_errors=True)


def supersede_last_run(name: str | None) -> None:
    """Replace the last run of this job file with one that did not start, in case this one gets no further."""
    job_file = Path(name or DEFAULT_FILE)
    folder = own_folder(job_file)
    try:
        if not (folder / HEADER_FILE).exists():
            return
    except OSError:  # The name is a problem, and too long for a file's.
        return
    # The folder is named without the suffix, so `gemm.csv` must not take that of the job in `gemm.yaml`.
    if job_file.suffix not in _YAML and any(job_file.with_suffix(suffix).exists() for suffix in _YAML):
        return
    job = JobRecord(name="", steps=[StepRecord(_START, Conclusion.FAILURE, _NOT_STARTED, [_START])])
    started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    header = RunHeader(started=started, target=None, versions={}, seed=0, plan_digest="", suites=[], job=job)
    plan = {_START: [STEP]}
    with contextlib.closing(Journal(folder)) as journal:
        journal.write(Run(describing(header, plan), plan, [Result(_START, STEP, Outcome.NOT_RUN, _NOT_STARTED)], []))
        clear_outputs(folder)
