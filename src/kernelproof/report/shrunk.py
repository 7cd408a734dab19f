"""A shrunk problem in words."""

from kernelproof.results.findings import Shrunk

_LAST_LINES = 8  # Of what the script has printed.


def shrunk_lines(shrunk: Shrunk) -> list[str]:
    ending = "" if shrunk.finished else "; the budget ran out, so it may shrink further"
    lines = [*shrunk.diagnosis.splitlines(), f"shrunk in {shrunk.checks:,} checks from {shrunk.given}{ending}"]
    if shrunk.matters:
        width = max(map(len, shrunk.matters))
        lines += ["what matters:", *(f"  {key:{width}}  {effect}" for key, effect in shrunk.matters.items())]
    if shrunk.irrelevant:
        lines.append(f"what does not matter: {', '.join(shrunk.irrelevant)}")
    lines.append(f"{shrunk.script} {script_verdict(shrunk)}:")
    return lines + [f"  {line}" for line in shrunk.script_output.splitlines()[-_LAST_LINES:]]


def script_verdict(shrunk: Shrunk) -> str:
    if not shrunk.script_shows_it:
        return "DOES NOT show the fault when run alone"
    return "shows the fault" if shrunk.script_needs_kernelproof else "shows the fault without kernelproof"
