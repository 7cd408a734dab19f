"""Ask the vendors' programs, and torch, which GPUs there are."""

import csv
import dataclasses
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence

from kernelproof.errors import SetupError
from kernelproof.scrub.escapes import ESCAPE
from kernelproof.targets.gpu import Gpu

_LIMIT_S = 120
_AMD_NAME = re.compile(r"gfx[0-9a-f]{3,4}(?:-[a-z0-9]+)*(?::\w+[+-])*")
# In a child, since a driver that hangs or crashes must not take us with it.
_ASK_TORCH = """
import importlib.util, json, pathlib, runpy, sys
# torch takes seconds to import, and a build for the CPU alone says so in a small file.
spec = importlib.util.find_spec("torch")
for file in (pathlib.Path(folder, "version.py") for folder in spec.submodule_search_locations or ()):
    build = runpy.run_path(str(file)) if file.is_file() else {}
    if "__version__" in build and not (build.get("hip") or build.get("cuda")):
        print("\\n" + json.dumps([build["__version__"], False, []]))
        sys.exit()
import torch
chips = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_available() else 0))
gpus = [
    (c.gcnArchName if torch.version.hip else f"sm_{c.major}{c.minor}", c.multi_processor_count, c.name) for c in chips
]
print("\\n" + json.dumps([torch.__version__, bool(torch.version.hip or torch.version.cuda), gpus]))
"""


class Absent(SetupError):
    """This source is not on the machine."""


def ask_rocminfo(environment: Mapping[str, str]) -> list[Gpu]:
    return parse_rocminfo(_output([_find(environment, "rocminfo")], environment))


def parse_rocminfo(text: str) -> list[Gpu]:
    """Also a part of its output, as a bug report has."""
    gpus: list[Gpu] = []
    in_gpu = any_agent = False
    for key, value in re.findall(r"^[ \t]*(\w[\w ]*):[ \t]*(.*?)\s*$", ESCAPE.sub("", text), re.MULTILINE):
        key, changes = key.lower(), dict[str, object]()
        if key == "name" and "-amd-amdhsa-" not in value:
            any_agent, in_gpu = True, bool(_AMD_NAME.fullmatch(value))
            gpus += [Gpu(value)] * in_gpu
        elif key == "name" and (isa := _AMD_NAME.search(value)) and "generic" not in value:
            changes["target"] = isa[0]
        elif key == "uuid" and not value.startswith("GPU-XX"):
            changes["identity"] = value
        elif key == "marketing name":
            changes["product"] = value
        elif key in ("asic revision", "compute unit") and (number := re.match(r"\d+", value)):
            changes["revision" if key == "asic revision" else "compute_units"] = int(number[0])
        if in_gpu and changes:
            gpus[-1] = dataclasses.replace(gpus[-1], **changes)  # type: ignore[arg-type]
    if not any_agent:
        raise SetupError(_complaint(text))
    return gpus


def ask_amdgpu_arch(environment: Mapping[str, str]) -> list[Gpu]:
    return _names(_output([_find(environment, "amdgpu-arch", "offload-arch")], environment))


def ask_enumerator(environment: Mapping[str, str]) -> list[Gpu]:
    return _names(_output([_find(environment, "rocm_agent_enumerator")], environment))


def ask_nvidia(environment: Mapping[str, str]) -> list[Gpu]:
    command = [_find(environment, "nvidia-smi"), "--query-gpu=uuid,compute_cap,name", "--format=csv,noheader"]
    rows = csv.reader(_output(command, environment).splitlines(), skipinitialspace=True)
    return [
        Gpu(f"sm_{row[1].replace('.', '')}" if re.fullmatch(r"\d+\.\d", row[1]) else "", row[0], product=row[2])
        for row in rows
        if len(row) >= 3
    ]


def ask_torch(environment: Mapping[str, str]) -> list[Gpu]:
    if importlib.util.find_spec("torch") is None:
        raise Absent("not installed")
    output = _output([sys.executable, "-P", "-c", _ASK_TORCH], environment)
    version, for_gpus, gpus = json.loads(next(line for line in reversed(output.splitlines()) if line.startswith('["')))
    if not for_gpus:
        raise Absent(f"{version} is built for the CPU alone")
    return [Gpu(target, compute_units=units, product=product) for target, units, product in gpus]


def _names(text: str) -> list[Gpu]:
    return [Gpu(word) for word in text.split() if _AMD_NAME.fullmatch(word) and word != "gfx000"]  # gfx000 is the CPU.


def _find(environment: Mapping[str, str], *programs: str) -> str:
    rocm = environment.get("ROCM_PATH", "/opt/rocm")
    path = os.pathsep.join([environment.get("PATH", os.defpath), f"{rocm}/bin", f"{rocm}/llvm/bin"])
    for found in filter(None, (shutil.which(program, path=path) for program in programs)):
        return found
    raise Absent("not installed")


def _output(command: Sequence[str], environment: Mapping[str, str]) -> str:
    try:
        done = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_LIMIT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise SetupError(f"no answer in {_LIMIT_S} s") from None
    except OSError as error:
        raise SetupError(f"it cannot be started: {error.strerror}") from error
    if done.returncode:
        raise SetupError(_complaint(done.stdout or done.stderr or f"it ended with the code {done.returncode}"))
    return done.stdout


def _complaint(text: str) -> str:
    """The line that says what went wrong."""
    lines = [line.strip() for line in ESCAPE.sub("", text).splitlines() if line.strip()] or ["it printed nothing"]
    return next((line for line in reversed(lines) if re.search("Unable|NOT|rror|ailed", line)), lines[-1])[:200]
