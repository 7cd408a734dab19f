"""`kernelproof build`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kernelproof.cli.options import Allow, ChipFiles, Json, Keyword, Rules, Texts, Timeout, Versions, allowed_outcomes


def build(
    sources: Annotated[
        list[Path],
        Argument(
            metavar="SOURCE",
            help="A `.hip`, `.cl`, `.cu` or Triton `.py` file, a folder of such files, or a YAML list of builds.",
        ),
    ],
    targets: Annotated[
        Texts,
        Option(
            "--target",
            metavar="NAME",
            help="Build for this chip, for each chip of this family, or with `all` for the main AMD chips. A source "
            "that names its own target ignores this. Default: this machine's GPU.",
        ),
    ] = None,
    require: Annotated[
        Texts,
        Option(
            metavar="NAME",
            help="Fail unless the code contains this instruction. Give a name or a pattern, or `matrix`, `fp8`, `mx` "
            "or `tf32` for any matrix instruction of that kind.",
        ),
    ] = None,
    flags: Annotated[Texts, Option(metavar="FLAGS", help="Flags for clang or nvcc, as one string.")] = None,
    kernel: Annotated[
        Texts,
        Option(
            metavar="CALL",
            help="The Triton kernel to compile, with its arguments' types and constants, as in `'scale(*fp16, i32, "
            "64)'`.",
        ),
    ] = None,
    clang: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="The compiler for HIP and OpenCL. Default: ROCm's clang, or else the newest clang on `PATH`.",
        ),
    ] = None,
    nvcc: Annotated[
        str | None, Option(metavar="PATH", help="The compiler for CUDA. Default: the nvcc on `PATH`.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Write the run folder here, with the code objects in `objects/TARGET/`."),
    ] = None,
    cache: Annotated[
        Path | None,
        Option(metavar="DIR", help="Keep compiled objects in this folder. Default: `~/.cache/kernelproof/build`."),
    ] = None,
    no_cache: Annotated[bool, Option("--no-cache", help="Compile everything anew, without the cache.")] = False,
    jobs: Annotated[
        int | None,
        Option(
            "-j",
            "--workers",
            metavar="N",
            min=1,
            max=1024,
            help="The number of compilations that run at once. Default: one for each CPU.",
        ),
    ] = None,
    timeout: Timeout = 600,
    keyword: Keyword = None,
    rules: Rules = None,
    versions: Versions = None,
    allow: Allow = None,
    chips: ChipFiles = None,
    as_json: Json = False,
) -> None:
    """Compile kernels for any chip without a GPU, and audit the code objects.

    Each compilation is a test. See docs/guides/binaries.md.
    """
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
