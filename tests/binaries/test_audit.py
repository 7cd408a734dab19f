"""`audit`, on libraries of real objects."""

import json
import shutil
import zlib

import pytest
from code_objects import SHARD, bundle, files_for, install, library, master, needs_clang, plain, shard
from support import EXAMPLES

from kernelproof.binaries.audit import audit, wanted_targets
from kernelproof.report.binaries import audit_json
from kernelproof.targets.chips import Chips

pytestmark = needs_clang
CHIPS = Chips()
OURS = f"gfx942/{SHARD}_gfx942"


def findings(path, *targets):
    return audit(path, CHIPS, wanted_targets(targets, CHIPS)).findings


def codes(path, *targets):
    return [each.code for each in findings(path, *targets)]


@pytest.fixture
def root(tmp_path):
    return library(tmp_path, "gfx942", "gfx950", "gfx1201", "gfx1250")


def test_a_whole_library_is_clean_from_any_folder_above_or_in_it(root, cli, tmp_path):
    for path in (tmp_path, root, root / "gfx950", root / f"{OURS}.co", root / f"{OURS}.dat"):
        assert codes(path, "all") == []
    done = cli("audit", tmp_path, "--types", "--target", "gfx942:xnack-;gfx120X")
    assert done.returncode == 0
    assert "gfx1250: f16×f16→f16 TN bias=f16\n" in done.stdout
    assert ["gfx950", "4", "4", "0", "1", "1"] in [line.split() for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    ("name", "content", "code", "text"),
    [
        ("gfx942/extop_gfx942.co", None, "missing-file", "extop_gfx942.co"),
        ("gfx950/rr_custom_kernels_gfx950.co", None, "missing-file", "rr_custom"),
        ("gfx942/TensileLibrary_lazy_gfx942.dat.zlib", None, "missing-file", "TensileLibrary_lazy_gfx942"),
        (f"{OURS}.co", None, "missing-kernel", "no code object"),
        (f"{OURS}.dat", lambda: shard("gemm", "lost"), "missing-kernel", ": lost"),
        (f"{OURS}.dat.zlib", lambda: zlib.compress(shard("gemm")), "two-indexes", SHARD),
        (f"{OURS}.co", lambda: plain("gfx950"), "wrong-target", "is for gfx950, but the name says gfx942"),
        (f"{OURS}.co", lambda: bundle({"gfx950": plain("gfx942")}), "wrong-target", "label says gfx950"),
        (
            f"{OURS}.co",
            lambda: bundle({"gfx942": plain("gfx942")}).replace(b"--gfx942\x7f", b"-" * 8 + b"\x7f"),
            "wrong-target",
            "label says nothing",
        ),
        (f"{OURS}.co", lambda: files_for("gfx942")[f"{SHARD}_gfx942.co"][:-9], "damaged", "cut short"),
        (f"{OURS}.dat", lambda: b"", "damaged", "index"),
        (f"{OURS}.dat", shard, "missing-kernel", "no solution"),
        (f"{OURS}.dat", lambda: shard("gemm").replace(b"Alik", b"Ailk"), "missing-kernel", "other transposes"),
        ("gfx942/Kernels.so-000-gfx942.hsaco", lambda: plain("gfx942"), "missing-file", "Kernels.so-000-gfx950"),
        ("../../libhipblaslt.so.1", lambda: b"", "damaged", "empty"),
        ("gfx942/extop_gfx942.co", lambda: plain("gfx942", "other"), "missing-kernel", "extop_gfx942.co: gemm"),
        ("gfx942/TensileLibrary_old_gfx942.dat", lambda: shard("gemm"), "orphan", "_old_"),
        ("gfx942/TensileLibrary_old_gfx942.co", lambda: plain("gfx942"), "orphan", "_old_"),
        (
            "gfx942/TensileLibrary_lazy_gfx942.dat.zlib",
            lambda: zlib.compress(master("gfx942", f"{SHARD}_gfx942", "gone")),
            "missing-shard",
            "gone.dat",
        ),
        (
            "gfx942/TensileLibrary_lazy_gfx942.dat.zlib",
            lambda: zlib.compress(master("gfx90a", f"{SHARD}_gfx942")),
            "wrong-target",
            "gfx90a",
        ),
        ("gfx942/extop_gfx950.co", lambda: plain("gfx950"), "misplaced", "named for gfx950"),
        ("gfx942/rr_custom_kernels_gfx942.co", lambda: plain("gfx942"), "misplaced", "only gfx950"),
        ("gfx942/notes.txt", lambda: b"", "misplaced", "no target"),
        ("extop_gfx942.co", lambda: plain("gfx942"), "misplaced", "in the root"),
        ("gfx942/extra_gfx942-xnack+.hsaco", lambda: plain("gfx942:xnack-"), "wrong-target", "gfx942:xnack+"),
    ],
)
def test_one_fault_is_one_finding(root, name, content, code, text):
    (root / name).write_bytes(content()) if content else (root / name).unlink()
    (found,) = findings(root.parents[1])
    assert (found.code, text in f"{found.text} {found.items}") == (code, True), found


@pytest.mark.parametrize(
    ("folder", "text"),
    [
        ("gfx1250v0", "now gfx1250-strict"),
        ("gfx1250-strict", "they are for gfx1250"),
        ("gfx1250-xnack-", "without features"),
    ],
)
def test_a_stale_folder_is_one_finding(root, cli, folder, text):
    many = {f"TensileLibrary_{number}_gfx1250.co": plain("gfx1250") for number in range(434)}
    install(root / folder, files_for("gfx1250") | many)
    done = cli("audit", root, "--json")
    (found,) = json.loads(done.stdout)["findings"]
    assert (done.returncode, found["code"], len(found["items"]), text in found["text"]) == (
        1,
        "stale-folder",
        441,
        True,
    )


@pytest.mark.triton
@pytest.mark.slow
def test_a_stepping_is_a_target_of_its_own(root, cli, tmp_path):
    (tmp_path / "k.py").write_text(
        "import triton, triton.language as tl\n@triton.jit\ndef gemm(x):\n    tl.store(x, 1)\n"
    )
    cli("build", "k.py", "--kernel", "gemm(*i32)", "--target", "gfx1250-strict", "--out", "o", "--no-cache")
    strict = (tmp_path / "o/objects/gfx1250-strict/k_gemm_gfx1250-strict.hsaco").read_bytes()
    assert codes(root, "gfx1250-strict") == ["missing-target"]
    install(root / "gfx1250-strict", files_for("gfx1250-strict", strict))
    assert codes(root, "gfx1250-strict") == []

    install(root / "gfx1250-strict", files_for("gfx1250-strict", plain("gfx1250")))
    (found,) = findings(root)
    assert (found.text, len(found.items)) == ("the code is for gfx1250, but the name says gfx1250-strict", 3)


def test_a_flat_library_whose_shared_file_lacks_a_target(tmp_path):
    root = install(tmp_path / "hipblaslt/library", files_for("gfx942") | files_for("gfx1201"))
    assert codes(root) == []
    for path in root.glob("hipblasltTransform_*"):
        path.unlink()
    (root / "hipblasltTransform.hsaco").write_bytes(bundle({"gfx942": plain("gfx942")}))
    assert [(each.code, each.items) for each in findings(root)] == [("missing-target", ["gfx1201"])]
    assert codes(root, "gfx942") == []
    assert codes(root, "all;gfx950") == ["missing-target"] * 2
    install(root / "gfx1250v0", {"extop_gfx1250.co": plain("gfx1250")})
    assert codes(root, "gfx942") == ["stale-folder"]


@pytest.mark.parametrize(("owner", "lacking"), [("hipsparselt", 0), ("rocblas", 0), ("hipblaslt", 3)])
def test_only_hipblaslt_needs_its_further_files(tmp_path, owner, lacking):
    root = library(tmp_path, "gfx942", owner=owner)
    for path in [*root.glob("*/hipblaslt*"), *root.glob("*/extop*")]:
        path.unlink()
    assert codes(tmp_path) == ["missing-file"] * lacking


def test_rocblas_has_shards_for_all_targets_and_code_for_each_setting(tmp_path):
    stem = "TensileLibrary_Type_SS_fallback"
    files = {f"{stem}.dat": shard("gemm"), "TensileLibrary_lazy_gfx90a.dat": master("gfx90a", stem)}
    for sign in "+-":
        files[f"{stem}_gfx90a-xnack{sign}.hsaco"] = plain(f"gfx90a:xnack{sign}")
        files[f"Kernels.so-000-gfx90a-xnack{sign}.hsaco"] = plain(f"gfx90a:xnack{sign}", "helper")
    root = install(tmp_path / "rocblas/4.4.1/library", files)
    assert codes(tmp_path) == []
    (root / f"{stem}_gfx90a-xnack+.hsaco").unlink()
    assert "gfx90a:xnack+ lacks" in findings(tmp_path)[0].text
    (root / "Kernels.so-000-gfx90a-xnack+.hsaco").unlink()
    assert (codes(tmp_path, "gfx90a:xnack-"), codes(tmp_path, "gfx90a:xnack+")) == ([], ["missing-target"])


def test_the_elf_headers_say_which_setting_a_library_serves(tmp_path):
    root = install(tmp_path / "hipblaslt/library/gfx942", files_for("gfx942", plain("gfx942:xnack+")))
    assert (codes(tmp_path, "gfx942;gfx942:xnack+"), codes(tmp_path, "gfx942:xnack-")) == ([], ["missing-target"])
    helpers = {f"Kernels.so-000-gfx942-xnack{sign}.hsaco": plain(f"gfx942:xnack{sign}", "helper") for sign in "+-"}
    assert codes(install(root, helpers)) == ["missing-kernel"]
    install(root, {f"{SHARD}_gfx942.co": plain("gfx942")})  # The extra ops are still for xnack+ alone.
    assert (codes(tmp_path), codes(tmp_path, "gfx942:xnack-")) == ([], ["missing-target"])


def test_empty_folders_lack_their_files_whatever_other_code_is_there(root, tmp_path):
    (tmp_path / "other.hsaco").write_bytes(plain("gfx942"))
    for path in root.glob("gfx950/*"):
        path.unlink()
    assert [(each.code, each.items) for each in findings(tmp_path)] == [("missing-file", ["gfx950"])]
    assert codes(tmp_path, "gfx942") == []
    for path in root.glob("*/*"):
        path.unlink()
    assert (codes(tmp_path), codes(tmp_path, "gfx942")) == (["missing-file"], ["missing-file", "missing-target"])
    for path in root.iterdir():
        path.rmdir()
    assert codes(tmp_path) == ["missing-file"]


def test_a_master_in_yaml_is_noted_and_an_empty_one_is_damaged(tmp_path):
    name = "TensileLibrary_lazy_gfx942.yaml"
    install(tmp_path, {name: b"solutions: []", "Kernels.so-000-gfx942.hsaco": plain("gfx942")})
    found = json.loads(audit_json(audit(tmp_path, CHIPS, {})))
    assert (found["findings"], ["was not checked" in each for each in found["notes"]]) == ([], [True])
    assert codes(install(tmp_path, {name: b""}), "gfx942") == ["damaged"]


def test_a_folder_that_was_moved_aside_serves_no_target(root):
    (root / "gfx942").rename(root / "old")
    assert (codes(root), codes(root, "gfx942")) == ([], ["missing-target"])


def test_a_folder_that_links_to_another_targets_is_audited(root):
    (root / "gfx1250-strict").symlink_to("gfx1250")
    (root / "gfx942/loop").symlink_to("..")
    assert codes(root) == ["stale-folder"]


def test_code_in_another_chips_folder_is_to_be_moved_and_misnamed_code_rebuilt(tmp_path):
    (moved,) = findings(install(tmp_path / "gfx950", {"k_gfx942.hsaco": plain("gfx942")}))
    assert moved.fix == "move them to a folder named gfx942, or build them for gfx950"
    (rebuilt,) = findings(install(tmp_path / "gfx1201", {"k_gfx1201.hsaco": plain("gfx942")}))
    assert "a compiler and a bundler that know the target" in rebuilt.fix


def test_loose_objects_and_generic_targets(tmp_path):
    install(tmp_path, {"a_gfx1201.hsaco": plain("gfx12-generic"), "b.bin": plain("gfx942")})
    assert (codes(tmp_path, "gfx1200;gfx942"), codes(tmp_path, "gfx1250")) == ([], ["missing-target"])
    assert codes(install(tmp_path / "gfx950", {"k.hsaco": plain("gfx942")})) == ["wrong-target"]


def test_nothing_to_audit_is_no_pass(cli, tmp_path):
    shutil.copy(shutil.which("true"), tmp_path)
    assert [cli("audit", path).returncode for path in (".", "true", "absent")] == [3, 3, 2]


def test_coverage_shows_enabled_cases_with_no_kernel_and_disabled_ones_with_one(root, cli, tmp_path):
    half = "a_type: f16_r, b_type: f16_r, c_type: f16_r, d_type: f16_r, transB: N, M: 8"
    entries = {"fine": "transA: T", "no_solution": "transA: N", "forgotten": "transA: T, gpu_arch: '942'"}
    lines = [f"- {{name: {name}, {half}, {keys}}}" for name, keys in entries.items()]
    (tmp_path / "s.yaml").write_text("\n".join(["include: common.yaml", "Tests:", *lines]))
    done = cli("coverage", "s.yaml", "-I", EXAMPLES / "suite", "--library", root, "--json")
    rows = {row["entry"]: row["targets"] for row in map(json.loads, done.stdout.splitlines())}
    whys = {
        name: [[hole["why"] for hole in cells[chip]["holes"]] for chip in ("gfx942", "gfx1250")]
        for name, cells in rows.items()
    }
    assert whys == {"fine": [[], []], "no_solution": [["no-kernel"]] * 2, "forgotten": [[], ["has-kernel"]]}


@pytest.mark.parametrize(
    ("keys", "runs"),
    [
        ("layout=ntt", 1),
        ("layout=nt", 1),
        ("layout=tn", 0),
        ("layout=ntt,bias=f16", 1),
        ("layout=ntt,bias=f32", 0),
        ("layout=ntt,act=relu", 0),
    ],
)
def test_a_problem_has_a_kernel_only_with_its_transposes_and_epilogue(root, cli, keys, runs):
    done = cli("coverage", f"matmul:m=8,n=8,k=8,dtype=f16,{keys}", "--library", root, "--json")
    assert json.loads(done.stdout)["targets"]["gfx942"]["runs"] == runs
