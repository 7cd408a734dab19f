"""`kernelproof build`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kernelproof.cli.options import Allow, ChipFiles, Json, Keyword, Rules, Texts, Timeout, Versions, allowed_outcomes


def build(
    sources: Annotated[
        list[Path], Argument(metavar="SOURCE", help="A .hip, .cl, .cu or Triton .py file; a folder; or a YAML list.")
    ],
    targets: Annotated[
        Texts,
        Option("--target", metavar="NAME", help="For sources with no pin: a chip, a family or all. Default: this GPU."),
    ] = None,
    require: Annotated[Texts, Option(metavar="NAME", help="A name or pattern; or matrix, fp8, mx, tf32.")] = None,
    flags: Annotated[Texts, Option(metavar="FLAGS", help="For clang or nvcc, as one string.")] = None,
    kernel: Annotated[Texts, Option(metavar="CALL", help="For Triton, as in 'scale(*fp16, i32, 64)'.")] = None,
    clang: Annotated[str | None, Option(metavar="PATH", help="Default: ROCm's, or else the newest.")] = None,
    nvcc: Annotated[str | None, Option(metavar="PATH", help="Default: that on PATH.")] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write the run folder there, and the objects in it.")
    ] = None,
    cache: Annotated[Path | None, Option(metavar="DIR", help="Default: ~/.cache/kernelproof/build.")] = None,
    no_cache: Annotated[bool, Option("--no-cache", help="Compile everything anew.")] = False,
    jobs: Annotated[
        int | None, Option("-j", "--workers", metavar="N", min=1, max=1024, help="Workers. Default: one for each CPU.")
    ] = None,
    timeout: Timeout = 600,
    keyword: Keyword = None,
    rules: Rules = None,
    versions: Versions = None,
    allow: Allow = None,
    chips: ChipFiles = None,
    as_json: Json = False,
) -> None:
    """Compile kernels for any chip with no GPU, and audit what comes out. Each build is a test."""
    from kernelproof.binaries.compilers import VARIABLES
    from kernelproof.plan.recipes import Asked
    from kernelproof.plan.setting import Setting
    from kernelproof.runner import build as work
    from kernelproof.runner.batch import Limits
    from kernelproof.runner.run_suites import Request
    from kernelproof.runner.sharing import Sharing
    from kernelproof.targets.host import usable_cpus

    variables = {VARIABLES[name]: path for name, path in (("clang", clang), ("nvcc", nvcc)) if path}
    setting = Setting(chips or [], rules or [], versions or [], os.environ | variables)
    request = Request(
        keyword=keyword,
        out=out,
        as_json=as_json,
        allowed=allowed_outcomes(allow),
        sharing=Sharing(jobs or usable_cpus(), pin=False),
        limits=Limits(timeout),
        setting=setting,
    )
    asked = Asked(targets or [], flags or [], require or [], kernel or [], lambda: str(setting.host_target))
    raise typer.Exit(work.build(sources, asked, None if no_cache else cache or work.default_cache(), request))
