"""Build one recipe, and audit what comes out."""

import re
from dataclasses import dataclass
from pathlib import Path

from kernelproof.binaries import instructions
from kernelproof.binaries.audit import check_file
from kernelproof.binaries.compilers import CompileError, compile_source
from kernelproof.binaries.files import read_file
from kernelproof.binaries.recipe import VENDORS, Recipe
from kernelproof.binaries.triton_compiler import compile_kernel
from kernelproof.errors import Unsupported
from kernelproof.results.outcome import Outcome
from kernelproof.targets.chips import Chips


@dataclass(frozen=True, slots=True)
class Built:
    outcome: Outcome
    reason: str
    detail: str = ""


def build(recipe: Recipe, out: Path, chips: Chips, cache: Path | None) -> Built:
    """`out` is named for the target, which the audit holds it against. It is there afterwards only if all is well."""
    chip = chips.detected(recipe.target).chip
    try:
        if not recipe.target.startswith(VENDORS[recipe.language]):
            raise Unsupported(f"{recipe.language} is not built for {recipe.target}")
        compiled = compile_kernel(recipe, chip, cache) if recipe.kernel else compile_source(recipe, cache)
    except Unsupported as error:
        return Built(Outcome.UNSUPPORTED, str(error))
    except CompileError as error:
        first = next(
            (line for line in str(error).splitlines() if re.search("error|fatal", line)), "the compiler failed"
        )
        return Built(Outcome.FAILED, instructions.explain_shape(str(error), chip, chips) or first, str(error))
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_bytes(compiled.binary)
    file, found = read_file(out, chips.machines), instructions.mnemonics(compiled.assembly)
    faults = [f"{each.text} ({each.item})" for each in check_file(file, chips)]
    if not faults and not any(each.kernels for each in file.objects):
        faults.append("it compiles, but to no kernel")
    faults += filter(None, (instructions.unmet(each, found, chip, chips) for each in recipe.requires))
    if faults:
        out.unlink()
        return Built(Outcome.FAILED, faults[0], "\n".join(faults[1:]))
    return Built(Outcome.PASSED, "from the cache" * compiled.was_cached)
