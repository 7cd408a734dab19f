"""The files that `init` writes."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from kernelproof.config.git import repository_root
from kernelproof.config.job import Command, Diff, Job, Tests
from kernelproof.config.job_file import job_schema, read_job
from kernelproof.errors import InputError, SetupError
from kernelproof.jobs.paths import job_name, read_paths
from kernelproof.targets.chip import chip_files_in
from kernelproof.targets.chips import Chips, split_names
from kernelproof.targets.gpu import CUDA, ROCR

WORKFLOW, SCHEMA = ".github/workflows/kernelproof.yml", ".github/kernelproof.schema.json"
_PINS = {
    "checkout": "de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2",
    "cache": "8b402f58fbc84540c8b491a91e594a4576fec3d7 # v5.0.2",
    "download": "37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0",
    "upload": "b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0",
}
_DEVICES = {
    "amd": f"--device /dev/kfd --device /dev/dri --group-add video --env {ROCR}",
    "nvidia": f"--gpus all --env {CUDA}",
    "other": "",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Runner:
    labels: Sequence[str]
    image: str | None  # With none, the workflow reads a variable of the repository, as for `install`.
    install: str | None
    shards: int = 1


def schema_text() -> str:
    return json.dumps(job_schema(), indent=2) + "\n"


def starter_files(file: Path, runner: Runner, *, targets: Sequence[str], chips: Sequence[Path]) -> dict[Path, str]:
    """Return the text of each file to write. That of a job file which is there already is empty."""
    root, names = repository_root(file), tuple(split_names(targets))
    if os.path.lexists(file):
        job = read_job(file)
        if chips or (names and list(names) != split_names(job.target)):
            raise InputError(f"{file} is there already, and stays as it is; set target and chips in it, not by flags")
        files = {file: ""}
    else:
        chip_files = tuple(os.path.relpath(path, file.parent) for path in chips)
        job = Job(path=file, target=names, chips=chip_files, steps=())
        schema = os.path.relpath(root / SCHEMA, file.parent.resolve())
        files = {file: _render("job.yaml", job=job, schema=schema), root / SCHEMA: schema_text()}
    return files | {root / WORKFLOW: _workflow(job, root, runner)}


def write_new(path: Path, text: str) -> bool:
    """Write a file, unless something of that name is there. Returns whether it was written."""
    if os.path.lexists(path):
        return False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}; its folder must be a writable one") from error
    return True


def _workflow(job: Job, root: Path, runner: Runner) -> str:
    if runner.install is not None and "://" not in runner.install:
        raise InputError(
            f"--install {runner.install[:80]!r} is not a URL; kernelproof is in no package index, "
            "so give the URL of a wheel, or git+URL for a repository"
        )
    read_paths(job, root)  # Better refused here than in the first pull request.
    name = job_name(job.path, root)
    history = Path(os.path.normpath(Path(name).parent / job.report.history))
    if history.parts[:1] in ((), ("..",)):
        raise InputError(
            f"{job.path}: report.history {job.report.history[:80]!r} is not a folder inside the repository; "
            "give one, or an absolute path on the runner"
        )
    folders = (job.sdk and job.sdk.cache, job.host.gpu_lock, str(history))
    volumes = list(dict.fromkeys(folder for folder in folders if folder and Path(folder).is_absolute()))
    for folder in volumes:
        if ":" in folder:
            raise InputError(f"{job.path}: {folder[:80]!r} cannot be a container's volume; give a folder with no colon")
    return _render(
        "workflow.yml",
        job=job,
        job_file=name,
        runner=runner,
        pins=_PINS,
        devices=_DEVICES[_vendor(job)],
        volumes=volumes,
        fetch_depth=_fetch_depth(job),
        history=None if history.is_absolute() else history.as_posix(),
    )


def _fetch_depth(job: Job) -> int | None:
    """Return how much history the job's bases need: 2 commits, or 0 for all of it. None if it has no base."""
    written = [job.base, *(step.base for step in job.steps if isinstance(step, Command | Diff | Tests))]
    bases = {base for base in written if base and base.lower() not in ("true", "false")}
    if not bases:
        return None
    return 2 if bases <= {"HEAD", "HEAD^", "HEAD^1", "HEAD~", "HEAD~1"} else 0


def _vendor(job: Job) -> str:
    files = [Path(os.path.normpath(job.path.parent / name)) for name in job.chips]  # The job's folder may be new.
    chips = Chips([*chip_files_in(os.environ), *files])
    vendors = {chip.vendor for name in split_names(job.target) for chip in chips.select(name)} or {"amd"}
    if vendors >= {"amd", "nvidia"}:
        raise InputError(f"the target {', '.join(job.target)} has AMD and NVIDIA chips; one workflow serves one kind")
    return min(vendors, key=list(_DEVICES).index)


def _text(value: str) -> str:
    """Quote a value for YAML, which takes JSON's strings."""
    if not value.strip() or not value.isprintable() or "${{" in value:
        raise InputError(
            f"{value[:80]!r} cannot be written safely into a workflow; give one printable line, without ${{{{"
        )
    return json.dumps(value, ensure_ascii=False)


def _render(template: str, **values: object) -> str:
    # GitHub's expressions have Jinja's usual brackets.
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kernelproof.jobs"),
        variable_start_string="<<",
        variable_end_string=">>",
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["text"] = _text
    return environment.get_template(f"{template}.jinja").render(values)
