"""A job's run folder: where it is, what may be written over, and how the job that is writing to it is cancelled."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import psutil

from kernelproof.config.job import DEFAULT_FILE
from kernelproof.errors import InputError, SetupError
from kernelproof.results.journal import HEADER_FILE, Journal, Run, RunHeader, describing, holds_run, started_now
from kernelproof.results.outcome import Outcome, Result
from kernelproof.results.steps import STEP, Conclusion, JobRecord, StepRecord

REPORTS = {"html": "report.html", "json": "report.json", "junit": "junit.xml"}
LOGS = "logs"
_RUNNING_FILE = ".running"
_CANCEL_WAIT_S = 240  # GitHub gives the steps of a cancelled job five minutes in all.
_YAML = (".yaml", ".yml")
_START = "(start)"
# It quotes no error, since the job's scrub patterns are in a file that may not have been read.
_NOT_STARTED = "the job did not start; run it with --dry-run to see why"


def default_folder(job_file: Path) -> Path:
    """Return the run folder that a job has when the user names none. Each run replaces the one before."""
    return job_file.parent / ".kernelproof" / job_file.stem


def refuse_to_overwrite(folder: Path, log_names: Iterable[str]) -> None:
    """Raise if a job would write over anything in a folder that the user has named."""
    if holds_run(folder):
        raise InputError(f"{folder} already holds a run; add --resume, give another folder, or remove that one")
    for name in (*REPORTS.values(), *(f"{LOGS}/{log}" for log in log_names)):
        if os.path.lexists(folder / name):
            raise InputError(f"the job would write over {folder / name}; give another folder, or remove that")


def clear_default_folder(folder: Path) -> None:
    """Remove an earlier run's reports and logs."""
    with contextlib.suppress(OSError):
        (folder.parent / ".gitignore").write_text("*\n")
    clear_reports(folder)
    shutil.rmtree(folder / LOGS, ignore_errors=True)


def clear_reports(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for name in REPORTS.values():
            (folder / name).unlink(missing_ok=True)


def supersede_last_run(name: str | None) -> None:
    """Replace the last run of this job file with one that did not start, in case this one gets no further."""
    job_file = Path(name or DEFAULT_FILE)
    folder = default_folder(job_file)
    if not os.path.exists(folder / HEADER_FILE) or _holds_another_run(folder):  # noqa: PTH110  A problem is too long for Path.
        return
    # The folder is named without the suffix, so `gemm.csv` must not take that of the job in `gemm.yaml`.
    if job_file.suffix not in _YAML and any(job_file.with_suffix(suffix).exists() for suffix in _YAML):
        return
    job = JobRecord(name="", steps=[StepRecord(_START, Conclusion.FAILURE, _NOT_STARTED, [_START])])
    header = RunHeader(started=started_now(), target=None, versions={}, seed=0, plan_digest="", suites=[], job=job)
    plan = {_START: [STEP]}
    with contextlib.closing(Journal(folder)) as journal:
        journal.write(Run(describing(header, plan), plan, [Result(_START, STEP, Outcome.NOT_RUN, _NOT_STARTED)], []))
        clear_default_folder(folder)


def _holds_another_run(folder: Path) -> bool:
    """Whether the folder's run is not a job's, as after `run cases.yaml --out .kernelproof/cases`."""
    try:
        header = msgspec.json.decode((folder / HEADER_FILE).read_bytes(), type=RunHeader)
    except (OSError, msgspec.DecodeError):
        return False
    # `report --out` writes a job's record too, but one without steps.
    return not (header.job and header.job.steps)


@contextlib.contextmanager
def cancellable(folder: Path) -> Iterator[None]:
    """Note this process in the run folder. A CI system's signal does not reach a job that runs under `docker exec`."""
    with contextlib.suppress(OSError):  # The journal will say that the folder cannot be written.
        (folder / _RUNNING_FILE).write_text(_identity(psutil.Process(os.getpid())))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            (folder / _RUNNING_FILE).unlink()


def cancel(folder: Path) -> bool:
    """Cancel the job that is writing to a folder, and wait until it has reported. Returns False if there is none."""
    try:
        noted = (folder / _RUNNING_FILE).read_text()
        process = psutil.Process(int(noted.split()[0]))
        if _identity(process) != noted:
            return False
        process.terminate()
    except (OSError, ValueError, IndexError, psutil.NoSuchProcess):
        return False
    except psutil.AccessDenied:
        raise SetupError(f"the job in {folder} is another user's; cancel it as that user") from None
    deadline = time.monotonic() + _CANCEL_WAIT_S
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                message = f"the job in {folder} has not ended after {_CANCEL_WAIT_S} s; give its cleanup a timeout"
                raise SetupError(message)
            time.sleep(0.05)
    return True


def _identity(process: psutil.Process) -> str:
    """Return a process's number and its start time, since numbers are used again."""
    return f"{process.pid} {process.create_time():.0f}"
