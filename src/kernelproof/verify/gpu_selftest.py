"""`kernelproof selftest --device cuda`: the faults that exist only on a GPU, each beside its correct twin."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from kernelproof.devices import open_device
from kernelproof.verify.check import check
from kernelproof.verify.selftest import OURS, Call, Row


def gpu_selftest(device: str, seed: int) -> Iterator[Row]:
    """A fault counts as caught only with its right cause."""
    open_device(device)  # It has the words for a missing GPU, or a missing torch.
    from kernelproof.backends.gpu_mutants import twins

    for pair in twins():
        for faulty in (False, True):
            kernel = pair.make(faulty=faulty)
            verdict = check(kernel, pair.problem, device=device, repeat=pair.repeat, seed=seed, require=pair.require)
            diagnosis = "" if verdict.passed else verdict.cause or verdict.reason
            if faulty:
                call = Call.CAUGHT if diagnosis.startswith(pair.cause) else Call.MISSED
            else:
                call = Call.PASSES if verdict.passed else Call.REJECTS
            yield Row(pair.fault if faulty else "", pair.what, verdict.problem, {OURS: call}, diagnosis)


def table(rows: Sequence[Row]) -> Table:
    found = Table("Planted fault on the GPU", OURS, "its twin", "cause", box=box.SIMPLE, pad_edge=False)
    for twin, faulty in zip(rows[::2], rows[1::2], strict=True):
        calls = [
            Text(call, "green" if call.is_right else "red") for call in (faulty.verdicts[OURS], twin.verdicts[OURS])
        ]
        found.add_row(f"{faulty.fault:4}{faulty.what}", *calls, Text(faulty.diagnosis.partition(":")[0]))
    return found
