"""A fresh venv with a pinned SDK, and whether its compiler is the expected one."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kernelproof.config.job import Compiler, Sdk
from kernelproof.errors import SetupError
from kernelproof.jobs.hygiene import UNREAD_DAYS, prune

_LOOKUP_S = 60


def install(sdk: Sdk, venv: Path, *, is_nightly: bool) -> None:
    """Make a venv with the SDK's packages.

    Only the nightly writes the cache, since a pull request's code must not be able to plant a wheel for other jobs.
    """
    if subprocess.run([sys.executable, "-m", "venv", venv], check=False).returncode:
        raise SetupError("cannot make a venv; install Python's venv module, or point TMPDIR elsewhere")

    def pip(*arguments: object, quiet: bool = False) -> bool:
        common = ["--no-cache-dir", "--disable-pip-version-check", "--progress-bar=off"]
        command = [str(venv / "bin/python"), "-m", "pip", *map(str, arguments), *common, *sdk.install]
        return not subprocess.run(command, check=False, capture_output=quiet).returncode

    index = [f"--extra-index-url={sdk.index}"] if sdk.index else []
    cache = Path(sdk.cache).absolute() if sdk.cache else None
    links = [f"--find-links={cache}"] if cache else []
    if cache and is_nightly:
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as staging:  # Other jobs must not see half a wheel.
                pip("wheel", f"--wheel-dir={staging}", *links, *index)
                for wheel in Path(staging).iterdir():
                    wheel.replace(cache / wheel.name)
            print(f"files removed from the cache, unread for {UNREAD_DAYS} days: {prune(cache, time.time())}")
        except OSError as error:
            print(f"warning: cannot update the cache {cache}: {error.strerror}")
    if cache and pip("install", "--no-index", *links, quiet=True):
        print(f"installed from the cache: {' '.join(sdk.install)}")
    elif not pip("install", *index):
        raise SetupError(f"pip cannot install {' '.join(sdk.install)}; correct sdk.install or sdk.index")


def compiler_warning(compiler: Compiler) -> str | None:
    """Return a warning unless the SDK's compiler is the expected one."""
    answers = []
    for what, command in (("the SDK's", compiler.found), ("the expected", compiler.expected)):
        try:
            done = subprocess.run(
                ["bash", "-eo", "pipefail", "-c", command], stdout=subprocess.PIPE, timeout=_LOOKUP_S, check=True
            )
            answers.append(done.stdout.decode(errors="replace").strip())
        except subprocess.SubprocessError:
            answers.append("")
        if not answers[-1]:
            return f"{what} compiler could not be looked up, so the two were not compared"
    found, expected = answers
    if expected in found:
        return None
    return f"the SDK's compiler is not the expected one: {found.splitlines()[0]!r} lacks {expected.splitlines()[0]!r}"
