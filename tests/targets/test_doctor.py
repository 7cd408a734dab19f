"""Detection, on captured output and on stand-ins that print it."""

import json
import os
import shutil
import sys

import pytest
from support import program, rocminfo, why_no_gpu

from kernelproof.targets.blas import thread_limits
from kernelproof.targets.chips import Chips
from kernelproof.targets.detect import Source, detect_target, sight
from kernelproof.targets.doctor import blas_warnings, examine
from kernelproof.targets.examination import tally

CHIPS = Chips()
REVISION_0, REVISION_1 = 0xF837A280, 0xF877A280


def codes(remarks):
    return [remark.code for remark in remarks]


def topology(folder, version, capability=REVISION_1, count=1):
    for node in range(count + 1):
        (folder / f"nodes/{node}").mkdir(parents=True)
        (folder / f"nodes/{node}/properties").write_text(
            f"simd_count {256 * bool(node)}\nsimd_per_cu 4\ngfx_target_version {version * bool(node)}\n"
            f"capability {capability}\ncapability2 0\nunique_id {node}\n"
        )
    return folder


@pytest.fixture
def captured(tmp_path):
    def look(*agents, environment=(), kfd=None, **options):
        (tmp_path / "rocminfo.txt").write_text(rocminfo(*agents))
        captures = [tmp_path / "rocminfo.txt"] * bool(agents) + ([topology(tmp_path / "kfd", *kfd)] if kfd else [])
        found = examine(dict(environment), CHIPS, captures=captures, **options)
        shutil.rmtree(tmp_path / "kfd", ignore_errors=True)
        return found

    return look


SAMPLES = {
    "rocminfo/mi300x_x4.txt": "4 × gfx942",
    "rocminfo/mi300x_gfx941_docs.txt": "1 × gfx941",
    "rocminfo/mi250x_one_visible.txt": "1 × gfx90a",
    "rocminfo/rx7900xtx.txt": "1 × gfx1100",
    "rocminfo/rx9070xt_plus_igpu.txt": "1 × gfx1036, 1 × gfx1201",
    "rocminfo/fragment_mi350x_names.txt": "1 × gfx950",
    "rocminfo/fragment_gfx1151_npu_names.txt": "1 × gfx1151",
    "rocminfo/error_permission.txt": "Unable to open /dev/kfd read-write: Permission denied",
    "rocminfo/error_no_driver.txt": "ROCk module is NOT loaded, possibly no GPU devices",
    "kfd/mi210_x8": "8 × gfx90a",
    "kfd/mi300x_cpx": "63 × gfx942",
    "kfd/mi308x_partitioned": "32 × gfx942",
    "kfd/old_kernel_no_target_version": "2 × gfx900",
}


def test_every_real_sample_is_identified(real_data):
    found = {}
    for path in (real_data / "devices").glob("*/*"):
        seen = examine({}, CHIPS, captures=[path])
        found[f"{path.parent.name}/{path.name}"] = seen.sightings[0].silence or tally(seen.gpus)
    assert found == SAMPLES


@pytest.mark.parametrize(
    ("environment", "visible"),
    [
        ({"ROCR_VISIBLE_DEVICES": "2,0"}, [3, 1]),
        ({"ROCR_VISIBLE_DEVICES": ""}, []),
        ({"ROCR_VISIBLE_DEVICES": "1,7,0"}, [2]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-0000000000000003"}, [3]),
        ({"ROCR_VISIBLE_DEVICES": "1", "HIP_VISIBLE_DEVICES": "1"}, []),
        ({"HIP_VISIBLE_DEVICES": "2", "CUDA_VISIBLE_DEVICES": "0"}, [3]),
    ],
)
def test_the_visibility_variables_count(captured, environment, visible):
    found = captured(kfd=(90402, REVISION_1, 3), environment=environment)
    assert [int(gpu.identity[4:]) for gpu in found.gpus] == visible
    assert codes(found.warnings) == ([] if visible else ["gpus-hidden"])


@pytest.mark.parametrize(
    ("capability", "setting", "name", "warned"),
    [
        (REVISION_0, None, "gfx1250", True),
        (REVISION_0, "1", "gfx1250", True),
        (REVISION_0, "0", "gfx1250-strict", False),
        (REVISION_1, "0", "gfx1250", False),
    ],
)
def test_early_silicon_under_its_plain_name(captured, capability, setting, name, warned):
    found = captured(kfd=(120500, capability), environment={"HSA_DISABLE_GFX12_STRICT": setting} if setting else {})
    assert [target.chip.name for target in found.targets] == [name]
    assert [remark.fix for remark in found.warnings] == ["set HSA_DISABLE_GFX12_STRICT=0"] * warned


def test_a_runtime_that_says_strict_by_itself_is_believed(captured):
    found = captured(("gfx1250-strict", 0), kfd=(120500, REVISION_0), wanted=["gfx1250v0"])
    assert (found.warnings, found.refusals) == ([], [])


@pytest.mark.parametrize(
    ("agent", "wanted", "refused"),
    [
        (("gfx1250", 0), "gfx1250-strict", True),
        (("gfx1250", 0), "gfx1250", True),
        (("gfx1250-strict", 0), "gfx1250", True),
        (("gfx1250-strict", 0), "gfx125X", False),
        (("gfx950:sramecc+:xnack-", 1), "gfx942;gfx950", False),
        (("gfx950:sramecc+:xnack-", 1), "gfx950:xnack+", True),
    ],
)
def test_the_gate_takes_only_the_wanted_chip(captured, agent, wanted, refused):
    assert bool(captured(agent, wanted=[wanted]).refusals) is refused


def test_a_wanted_stepping_that_is_misnamed_needs_a_variable_and_no_other_machine(captured):
    def fixes(wanted):
        return [refusal.fix for refusal in captured(("gfx1250", 0), wanted=[wanted]).refusals]

    assert fixes("gfx1250-strict") == ["set HSA_DISABLE_GFX12_STRICT=0"]
    assert "run this on another machine" in fixes("gfx942")


def test_an_override_is_seen_through(captured):
    found = captured(
        ("gfx1100", 0), kfd=(110003,), environment={"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}, wanted=["gfx1100"]
    )
    assert codes(found.warnings) == ["sources-disagree", "version-overridden"]
    assert "rocminfo says 1 × gfx1100, and KFD says 1 × gfx1103" in found.refusals[0].text


@pytest.mark.parametrize("environment", [{"HSA_MODEL_MEMFILE": "m"}, {"LD_PRELOAD": "a.so:/opt/lib/librocjitsu.so"}])
def test_a_simulator_is_named_and_the_hosts_silicon_ignored(captured, environment):
    found = captured(("gfx1250", 1), kfd=(90402,), environment=environment, wanted=["gfx1250"])
    assert (codes(found.warnings), found.refusals, found.targets[0].simulator) == (["simulator"], [], True)


@pytest.mark.parametrize(
    ("environment", "export", "refused"),
    [
        ({"ROCR_VISIBLE_DEVICES": "2", "RUNNER_NAME": "host-gpu1"}, None, False),
        ({"RUNNER_NAME": "host-gpu1"}, "1", False),
        ({"ROCR_VISIBLE_DEVICES": "0,1", "RUNNER_NAME": "host-gpu1"}, "1", False),
        ({"RUNNER_NAME": "host-gpu9"}, "9", True),
        ({"ROCR_VISIBLE_DEVICES": "0,1"}, None, True),
        ({"ROCR_VISIBLE_DEVICES": "5"}, None, True),
        ({"RUNNER_NAME": "gpu1-host"}, None, True),
    ],
)
def test_one_gpu(captured, environment, export, refused):
    found = captured(kfd=(90402, REVISION_1, 4), environment=environment, one_gpu=True)
    assert (found.export.get("ROCR_VISIBLE_DEVICES"), bool(found.refusals)) == (export, refused)
    assert ("runner-name" in codes(found.warnings)) is bool(export)


def test_two_installs_are_told_from_a_link_to_one(captured, tmp_path):
    for version in ("7.1", "7.2"):
        for name in (".info/version", "lib/libamdhip64.so.7"):
            (tmp_path / version / name).parent.mkdir(parents=True)
            (tmp_path / version / name).write_text(version)
    (tmp_path / "rocm").symlink_to("7.2")
    one = {"ROCM_PATH": str(tmp_path / "rocm"), "PATH": str(program(tmp_path / "7.2/bin", "hipcc", ""))}
    assert captured(("gfx942", 1), environment=one | {"LD_LIBRARY_PATH": f"{tmp_path}/7.2/lib"}).warnings == []
    (warning,) = captured(("gfx942", 1), environment=one | {"LD_LIBRARY_PATH": f"{tmp_path}/7.1/lib"}).warnings
    assert f"{tmp_path}/7.1 (LD_LIBRARY_PATH)" in warning.text


def test_a_blas_built_for_fewer_threads_than_the_host_has():
    if not (limits := thread_limits()):
        pytest.skip("NumPy does not use OpenBLAS here")
    assert list(blas_warnings(min(limits.values()))) == []
    assert f"built for {min(limits.values())} threads" in next(blas_warnings(min(limits.values()) + 1)).text


def test_each_program_is_asked(tmp_path):
    program(tmp_path, "rocminfo", "ROCk module is loaded\nUnable to open /dev/kfd\n", 1)
    program(tmp_path, "offload-arch", "gfx950\ngfx1201\n")
    program(tmp_path, "rocm_agent_enumerator", "gfx000\ngfx950\ngfx1201\n")
    program(tmp_path, "nvidia-smi", "GPU-a, 8.9, NVIDIA L4\nGPU-b, 12.0, NVIDIA RTX\n")
    environment = {"PATH": str(tmp_path), "ROCM_PATH": "", "ROCR_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0"}
    sightings = {source: sight(source, environment, CHIPS) for source in Source if source not in ("KFD", "torch")}
    assert {source: each.silence or tally(each.visible) for source, each in sightings.items()} == {
        "rocminfo": "Unable to open /dev/kfd",
        "nvidia-smi": "1 × sm_89",
        "amdgpu-arch": "1 × gfx1201",
        "rocm_agent_enumerator": "1 × gfx1201",
    }


def test_a_chip_is_known_by_its_target_and_not_its_product_name(tmp_path):
    program(tmp_path, "rocminfo", rocminfo(("gfx950:sramecc+:xnack-", 1)))
    assert str(detect_target({"PATH": str(tmp_path)}, CHIPS)[0]) == "gfx950:sramecc+:xnack-"


@pytest.mark.parametrize(
    ("output", "code", "name", "doubt"),
    [(rocminfo(("gfx1250", 0)), 0, "gfx1250", "really gfx1250-strict"), ("Permission denied", 1, "unnamed", "denied")],
)
def test_a_doubtful_target_is_not_given_in_silence(tmp_path, output, code, name, doubt):
    if not why_no_gpu():
        pytest.skip("the real GPU would be found")
    target, doubts = detect_target({"PATH": str(program(tmp_path, "rocminfo", output, code))}, CHIPS)
    assert (str(target), doubt in doubts[0]) == (name, True)


def test_rocminfo_output_from_before_the_variable_was_set(captured):
    found = captured(*[("gfx942", 1)] * 4, environment={"RUNNER_NAME": "x-gpu2"}, one_gpu=True)
    assert (len(found.gpus), found.refusals) == (1, [])


@pytest.mark.parametrize(
    ("wanted", "is_accepted"), [("amd", True), ("gfx12X", True), ("gfx11X", False), ("nvidia", False)]
)
def test_a_family_selects_a_chip_that_has_no_row(captured, wanted, is_accepted):
    found = captured(("gfx1260", 1), wanted=[wanted])
    assert codes(found.warnings) == ["unknown-chip"]
    assert [f"and {wanted} is wanted" in refusal.text for refusal in found.refusals] == ([] if is_accepted else [True])


@pytest.mark.uses_gpu
def test_the_command_on_this_machine(cli):
    found = json.loads(cli("doctor", "--json").stdout)
    if why_no_gpu():
        assert (found["target"], found["gpus"]) == ("cpu", [])
    else:
        assert found["sources"]["torch"]["visible"][0].startswith(found["target"])
        assert "sources-disagree" not in [warning["code"] for warning in found["warnings"]]
    refused = cli("doctor", "--target", "gfx803")
    assert refused.returncode == 3
    assert "gfx803 is wanted" in refused.stdout


@pytest.mark.skipif(sys.platform != "linux" or os.path.exists("/dev/nvidiactl"), reason="needs a host with no GPU")  # noqa: PTH110
def test_the_command_shows_an_unreleased_chip(cli, tmp_path):
    path = f"{program(tmp_path / 'bin', 'rocminfo', rocminfo(('gfx1399', 0)))}:{os.environ['PATH']}"
    (tmp_path / "chips.yaml").write_text("chips: [{name: gfx1399, fp8: ocp}]")
    assert "nothing is known of gfx1399" in cli("doctor", PATH=path).stdout
    done = cli("doctor", "--target", "gfx1399", PATH=path, KERNELPROOF_CHIPS="chips.yaml")
    assert done.returncode == 0
    assert "FP8       OCP\n  MX        not known" in done.stdout
