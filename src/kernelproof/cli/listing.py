"""`kernelproof list`."""

import json

from kernelproof.cli.options import Inputs, Json, Keyword


def list_cases(inputs: Inputs = None, keyword: Keyword = None, as_json: Json = False) -> None:
    """Print the kernel cases that `run` would check, one on each line."""
    from kernelproof.workflows.suites import select_cases

    for case in select_cases(inputs or [], keyword):
        if as_json:
            print(json.dumps({"id": case.id, "source": case.source, "unsupported": case.unsupported or None}))
        else:
            print(f"{case.id}  # unsupported: {case.unsupported}" if case.unsupported else case.id)
