"""`audit` and `diff` on real libraries, and our reader against a loop of llvm-readelf.

python benchmarks/binaries.py HIPBLASLT_LIBRARY_FOLDER ROCBLAS_LIBRARY_FOLDER

docs/explanation/measurements.md says where to get the two.
"""

import argparse
import concurrent.futures
import hashlib
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import zstandard

from kernelproof.binaries import elf
from kernelproof.binaries.containers import pieces
from kernelproof.binaries.objects import read_objects
from kernelproof.targets.chips import Chips

KEYS = {
    "name": "name",
    "vgpr_count": "registers",
    "sgpr_count": "scalar_registers",
    "agpr_count": "accumulators",
    "vgpr_spill_count": "spills",
    "sgpr_spill_count": "scalar_spills",
    "group_segment_fixed_size": "lds_bytes",
    "private_segment_fixed_size": "scratch_bytes",
}
FIELD = re.compile(r"^  ([- ]) \.(\w+): *'?(.*?)'?$", re.MULTILINE)


def command(*arguments, lines=1):
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "kernelproof", *arguments], stdout=subprocess.PIPE, text=True
    ) as child:
        output = child.stdout.read()
        peak_kb = os.wait4(child.pid, 0)[2].ru_maxrss
    seconds = time.perf_counter() - started
    print(f"{arguments[0]}: {seconds:.1f} s, {peak_kb / 1e3:,.0f} MB", *output.splitlines()[-lines:], sep="\n  ")
    return seconds


def altered(source, folder):
    """A copy in which one instruction of one kernel differs. Returns that kernel's name."""
    shutil.copytree(source, folder)
    path = max(folder.glob("TensileLibrary*.co"), key=lambda each: each.stat().st_size)
    bundle = bytearray(zstandard.decompress(path.read_bytes()[24:]))
    file = elf.Elf(next(pieces(memoryview(bundle))).data)
    kernel = [each for each in file.symbols(file.symbol_table()) if each.kind == elf.FUNC][100]
    text = file.sections[kernel.section]
    text.data[kernel.value - text.address + 400] ^= 1
    packed = zstandard.compress(bundle)
    path.write_bytes(
        b"CCOB" + struct.pack("<HHII", 2, 1, 24 + len(packed), len(bundle)) + hashlib.md5(bundle).digest()[:8] + packed
    )
    return kernel.name


def against_readelf(folder):
    paths, machines = sorted([*folder.glob("*.co"), *folder.glob("*.hsaco")]), Chips().machines
    readelf_s = ours_s = count = 0
    for path in paths:
        started = time.perf_counter()
        text = subprocess.check_output(["llvm-readelf-22", "-n", path])
        readelf_s += time.perf_counter() - started
        started = time.perf_counter()
        (found,) = read_objects(path, machines)
        ours_s += time.perf_counter() - started
        theirs = []
        for dash, key, value in FIELD.findall(text.decode()):
            theirs += [dict.fromkeys(KEYS, "0")] * (dash == "-")
            theirs[-1] |= {key: value} if key in KEYS else {}
        assert theirs == [{key: str(getattr(each, name)) for key, name in KEYS.items()} for each in found.kernels], path
        count += len(theirs)
    print(f"{len(paths)} objects agree on {count:,} kernels")
    print(
        f"llvm-readelf: {readelf_s:.1f} s; our reader on one thread: {ours_s:.1f} s, {readelf_s / ours_s:.1f}× faster"
    )
    print(f"  {readelf_s / command('audit', folder):.1f}× faster than the loop, indexes included")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hipblaslt", type=Path)
    parser.add_argument("rocblas", type=Path)
    args = parser.parse_args()
    command("audit", args.hipblaslt, lines=4)
    against_readelf(args.rocblas)
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, since a child's peak memory starts at its parent's.
        with concurrent.futures.ProcessPoolExecutor(1) as pool:
            print("altered:", pool.submit(altered, args.hipblaslt, Path(folder, "copy")).result())
        command("diff", args.hipblaslt, Path(folder, "copy"), lines=2)


if __name__ == "__main__":
    main()
