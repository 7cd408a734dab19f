"""The table of chips, and the names that select from it."""

import re
import shutil
import struct
import subprocess

import msgspec
import pytest

from kernelproof import InputError
from kernelproof.binaries.audit import wanted_targets
from kernelproof.binaries.names import runs_on
from kernelproof.targets.chip import Chip
from kernelproof.targets.chips import Chips

CHIPS = Chips()


@pytest.mark.parametrize(
    ("name", "selected"),
    [
        ("gfx1250", "gfx1250"),
        ("gfx1250v0", "gfx1250-strict"),
        ("gfx1250-all", "gfx1250 gfx1250-strict"),
        ("GFX942:sramecc+:xnack-", "gfx942"),
        ("gfx90a-xnack+", "gfx90a"),
        ("gfx120X", "gfx1200 gfx1201"),
        ("gfx125X-dcgpu", "gfx1250 gfx1250-strict gfx1251"),
        ("gfx110X-dgpu", "gfx1100 gfx1101 gfx1102"),
        ("gfx103X-igpu", "gfx1033 gfx1035 gfx1036"),
        ("gfx12-generic", "gfx1200 gfx1201"),
        ("dcgpu-all", "gfx908 gfx90a gfx942 gfx940 gfx941 gfx950 gfx1250 gfx1250-strict gfx1251"),
        ("gfx9-generic", "gfx900 gfx902 gfx904 gfx906 gfx909 gfx90c"),
        ("gfx9-4-generic", "gfx942 gfx950"),
        ("gfx12-5-generic", "gfx1250 gfx1251"),
        ("sm_90a", "sm_90"),
        ("sm_10X", "sm_100 sm_103"),
    ],
)
def test_a_name_selects_exactly_what_it_asks_for(name, selected):
    assert [chip.name for chip in CHIPS.select(name)] == selected.split()


@pytest.mark.parametrize(
    ("name", "message"),
    [("gfx1205", "did you mean 'gfx1"), ("MI300X", "unknown chip"), ("gfx12*", "gfx1250-all"), ("gfx77X", "--chips")],
)
def test_an_unknown_name_is_an_error(name, message):
    with pytest.raises(InputError, match=message):
        CHIPS.select(name)


@pytest.mark.parametrize("texts", [[""], ["gfx942", " ;"]])
def test_an_empty_target_is_an_error(texts):
    for read in (CHIPS.targets, lambda texts: wanted_targets(texts, CHIPS)):
        with pytest.raises(InputError, match="names no chip"):
            read(texts)


def test_a_family_is_not_one_chip():
    with pytest.raises(InputError, match="give one of: gfx1200, gfx1201"):
        CHIPS.target("gfx120X")


@pytest.mark.parametrize(
    ("name", "need", "has"),
    [
        ("gfx942", "f8e4m3fnuz", True),
        ("gfx942", "f8e4m3", False),
        ("gfx950", "f8e5m2fnuz", False),
        ("gfx950", "tf32", True),
        ("gfx1201", "tf32", False),
        ("gfx1201", "f4e2m1", False),
        ("gfx1250-strict", "mx", None),
        ("gfx1310", "f8e4m3", None),
        ("sm_90", "mx", False),
        ("sm_100", "f6e3m2", True),
    ],
)
def test_what_is_not_known_is_neither_yes_nor_no(name, need, has):
    assert CHIPS.find(name).has(need) is has


def test_a_user_adds_a_chip_and_its_stepping(tmp_path):
    (tmp_path / "chips.yaml").write_text(
        "chips:\n- {name: gfx1259, like: gfx1250, fp8: unknown}\n"
        "- {name: gfx1259-early, like: gfx1259, stepping: {of: gfx1259, revision: 0}}\n"
    )
    chips = Chips([tmp_path / "chips.yaml"])
    assert [chip.name for chip in chips.select("gfx125X")][-2:] == ["gfx1259", "gfx1259-early"]
    added = chips.stepping_at("gfx1259", 0)
    assert (added.name, added.shapes["f16"], added.fp8, added.main) == ("gfx1259-early", ("16x16x32",), None, False)


def test_what_code_a_new_chip_runs_follows_from_its_row(tmp_path):
    (tmp_path / "chips.yaml").write_text(
        "generic: {gfx13-generic: 0xf0}\nchips:\n- {name: gfx1209, like: gfx1201}\n- {name: gfx960, like: gfx950}\n"
        "- {name: gfx1310, like: gfx1250, machine: 0x50, generic: gfx13-generic}\n"
    )
    chips = Chips([tmp_path / "chips.yaml"])
    assert runs_on("gfx12-generic", "gfx1209", chips)
    assert (chips.members("gfx13-generic"), chips.find("gfx960").custom_kernels) == (["gfx1310"], True)
    assert [runs_on(f"{name}:xnack+", f"{name}:xnack-", chips) for name in ("gfx1310", "gfx960")] == [True, False]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("{name: gfx1, like: gfx2}", "unknown chip 'gfx2'"),
        ("{name: gfx1, fp9: ocp}", "key of a chip 'fp9'; did you mean 'fp8'"),
        ("{name: gfx1, fp8: opc}", "'opc'.*fp8: ocp"),
        ("{name: gfx1, arithmetic: {f8: {products: 8, fraction_bits: -1, rounding: zero}}}", "fraction_bits"),
        ("{name: gfx1, shapes: {f16: [16]}}", "shapes"),
        ("{name: gfx1, machine: 0x4C}", "machine number 0x4C already belongs to gfx942"),
        ("{name: gfx1, machine: 0x59}", "already belongs to gfx12-generic"),
        ("{name: gfx1, generic: gfx13-generic}", "unknown generic target"),
        ("{wave: 32}", "name"),
        ("gfx1", "a chip is a mapping"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    (tmp_path / "chips.yaml").write_text(f"chips:\n\n- {row}\n")
    with pytest.raises(InputError, match=f"chips.yaml:3: .*{message}"):
        Chips([tmp_path / "chips.yaml"])


def test_a_chip_is_described_once_in_a_file_and_in_any_letter_case(tmp_path):
    file = tmp_path / "chips.yaml"
    file.write_text("chips:\n- {name: GFX1260, like: GFX950, fp8: FNUZ, features: unknown}\n")
    chip = Chips([file]).find("gfx1260")
    assert (chip.fp8, chip.features, chip.wave) == ("fnuz", (), 64)
    file.write_text(file.read_text() + "- {name: gfx1260, like: gfx942}\n")
    with pytest.raises(InputError, match=r"chips\.yaml:3: gfx1260 is described twice, first on line 2"):
        Chips([file])


@pytest.mark.parametrize("field", msgspec.structs.fields(Chip), ids=lambda field: field.name)
def test_the_example_that_an_error_gives_for_a_key_is_valid(tmp_path, field):
    file = tmp_path / "chips.yaml"

    def read(value):
        row = {"name": "gfx1260-early", field.name: value}
        file.write_text("chips:\n- name: gfx1260\n-" + "".join(f"\n  {key}: {text}" for key, text in row.items()))
        return Chips([file])

    with pytest.raises(InputError, match=rf"chips\.yaml:[45]: {field.name} is not valid") as error:
        read("[[wrong]]")
    example = str(error.value).partition(f"write it as in {field.name}: ")[2].partition(" (or ")[0]
    if field.name not in ("name", "machine"):  # Those two examples are taken.
        assert getattr(read(example).find("gfx1260-early"), field.name)


def test_checks_allow_for_the_arithmetic_of_a_users_chip(cli, tmp_path):
    (tmp_path / "flushing.py").write_text(
        "import numpy as np\n"
        "from kernelproof.devices import open_device\n"
        "open_device('cpu', 'numpy').target = 'gfx1260'\n"
        "def kernel(a, b, out):\n"
        "    a, b = (np.where(abs(x) < 2.0**-14, 0, x).astype('f4') for x in (a, b))\n"
        "    out[:] = a @ b\n"
    )
    run = ("run", "matmul:m=16,n=16,k=16,dtype=f16,out=f32", "--backend", "flushing.py:kernel", "--arrays", "numpy")
    for like, code in (("gfx90a", 0), ("gfx942", 1)):  # Only the first flushes f16.
        (tmp_path / "chips.yaml").write_text(f"chips: [{{name: gfx1260, like: {like}}}]")
        done = cli(*run, "--device", "cpu", "--chips", "chips.yaml", "--triage", 0)
        assert done.returncode == code, done.stdout
        assert "the arithmetic that chips.yaml:1 gives gfx1260" in done.stderr


def decoded(llvm_mc, name):
    """Each matrix instruction that LLVM finds among all the opcodes of their encoding."""
    if name.startswith("gfx9"):
        words = [(0xD3800000 | opcode << 16, 0x04020100) for opcode in range(128)]
    else:
        operands = ((0x4000, 0x1C020100), (0, 0x04020100), (0x4000, 0x1A020100), (0, 0x1C020100), (0x4000, 0x1C000100))
        words = [(0xCC000000 | opcode << 16 | low, high) for opcode in range(256) for low, high in operands]
    text = "\n".join(str([hex(byte) for byte in struct.pack("<II", *pair)]).replace("'", "") for pair in words)
    command = [llvm_mc, "-triple=amdgcn-amd-amdhsa", f"-mcpu={name}", "--disassemble"]
    output = subprocess.run(command, input=text, capture_output=True, text=True, check=False).stdout
    names = {"fp8": "f8", "bf8": "f8", "iu8": "i8", "iu4": "i4", "xf32": "tf32", "f8f6f4": "f8 f6 f4"}
    found = re.findall(r"v_(s?)\w*?_(\d+x\d+x\d+)_?(?:\d+b_)?([a-z0-9]+)", output)
    return {(bool(sparse), each, shape) for sparse, shape, kind in found for each in names.get(kind, kind).split()}


@pytest.mark.parametrize(
    "name", ["gfx906", "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1151", "gfx1201", "gfx1250"]
)
def test_the_shapes_are_those_that_llvm_decodes(name):
    if not (llvm_mc := shutil.which("llvm-mc-22")):
        pytest.skip("llvm-mc-22 is not installed")
    chip = CHIPS.find(name)
    tables = ((False, chip.shapes), (True, chip.sparse))
    ours = {(sparse, kind, shape) for sparse, table in tables for kind, shapes in table.items() for shape in shapes}
    theirs = decoded(llvm_mc, name)
    if name == "gfx1250":  # LLVM 22 also decodes RDNA4's instructions for it, which later compilers refuse.
        theirs -= decoded(llvm_mc, "gfx1201")
        ours -= decoded(llvm_mc, "gfx1201")
    assert ours == theirs
