"""What Triton's autotuner does beyond choosing a config for the forward pass."""

import pytest
from support import why_no_gpu

import kernelproof

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = triton.language
DEVICE = "cpu" if why_no_gpu() else "cuda"
ENOUGH, TOO_FEW = (3,), (2,)  # Grids, for 40 values in tiles of 16.
pytestmark = pytest.mark.triton


@triton.jit
def add_into(x, y, n, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(y + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


def tuned(**options):
    return triton.autotune([triton.Config({"TILE": tile}) for tile in (32, 16)], ["n"], **options)(add_into)


def copy_by(tuner, grid):
    def copy(x):
        tuner[grid](x, y := torch.zeros_like(x), len(x))
        return y

    return copy


def problem(**options):
    return kernelproof.define(lambda x: 1 * x, inputs={"x": "f32[40] -1..1"}, **options)


@pytest.mark.parametrize(("grid", "wrong"), [(ENOUGH, []), (TOO_FEW, ["add_into(TILE=16"])])
@pytest.mark.slow
def test_the_configs_of_a_backward_pass_are_checked(grid, wrong):
    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, grad: copy(grad))

    copy = copy_by(tuned(reset_to_zero=["y"]), grid)
    verdict = kernelproof.check(Copy.apply, problem(backward=True), device=DEVICE)
    assert [line.split("wrong: ")[1][:16] for line in str(verdict).splitlines() if "wrong: " in line] == wrong
    assert verdict.passed or verdict.reproducer.startswith("kernelproof.check(Copy.apply, ")
    assert "right: add_into(TILE=32" in str(verdict)


@pytest.mark.parametrize("option", ["reset_to_zero", "restore_value"])
def test_a_kernel_that_updates_its_output_must_have_it_reset_while_it_is_tuned(option):
    verdict = kernelproof.check(copy_by(tuned(**{option: ["y"]}), ENOUGH), problem(), device=DEVICE)
    assert (verdict.passed, "tuning" in str(verdict)) == (True, False)
    for variant in ("", "tuning"):
        forgotten = kernelproof.check(copy_by(tuned(), ENOUGH), problem(), device=DEVICE, variant=variant)
        assert (forgotten.reason[:13], option in forgotten.cause) == ("with tuning, ", True)


def test_two_tuners_of_one_function_are_both_varied():
    wrong, right = copy_by(tuned(reset_to_zero=["y"]), TOO_FEW), copy_by(tuned(reset_to_zero=["y"]), ENOUGH)
    verdict = kernelproof.check(lambda x: right(wrong(x)), problem(), device=DEVICE)
    assert ("TILE=16" in verdict.reason, "num_stages=3)#2" in str(verdict)) == (True, True)


def test_a_first_config_that_does_not_fit_the_chip_hides_nothing():
    def too_large(arguments):
        raise triton.runtime.errors.OutOfResources(2, 1, "shared memory")

    tuner = tuned()
    tuner.configs.insert(0, triton.Config({"TILE": 64}, pre_hook=too_large))
    verdict = kernelproof.check(copy_by(tuner, ENOUGH), problem(), device=DEVICE)
    assert (verdict.reason[:13], "TILE=64" in str(verdict)) == ("with tuning, ", False)


def test_a_tuner_makes_its_trial_launch_for_each_new_key():
    def halves(first):
        def copy(x):
            y = torch.zeros_like(x)
            tuner[ENOUGH](torch.zeros_like(x), torch.zeros_like(x), first)
            tuner[ENOUGH](x, y, len(x))
            return y

        return copy

    tuner = tuned()
    assert [kernelproof.check(halves(first), problem(), device=DEVICE).passed for first in (40, 20)] == [True, False]


@triton.jit
def add_whole_tiles(x, y, N: tl.constexpr, TILE: tl.constexpr, LOST: tl.constexpr):
    tl.static_assert(N % TILE == 0)
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(y + at, tl.load(x + at), at < N - LOST)


def copy_in_parts(configs, parts=(40,)):
    """Each config is a tile, and how many values it loses."""
    configs = [triton.Config({"TILE": tile, "LOST": lost}) for tile, lost in configs]
    tuner = triton.autotune(configs, ["N"])(add_whole_tiles)

    def copy(x):
        y = torch.zeros_like(x)
        for source, target in zip(x.split(parts), y.split(parts), strict=True):
            tuner[lambda meta: (triton.cdiv(meta["N"], meta["TILE"]),)](source, target, N=len(source))
        return y

    return copy


@pytest.mark.parametrize("tiles", [(16, 8, 4), (8, 16, 4), (8, 4, 16)], ids=str)
def test_a_config_that_fails_a_static_assert_is_passed_over(tiles):
    verdict = kernelproof.check(copy_in_parts([(tile, 0) for tile in tiles]), problem(), device=DEVICE)
    assert verdict.passed, verdict
    assert "right: add_whole_tiles(TILE=8" in str(verdict)
    assert "right: add_whole_tiles(TILE=4" in str(verdict)
    assert "TILE=16" not in str(verdict)


def test_a_kernel_whose_every_config_fails_a_static_assert_fails():
    assert kernelproof.check(copy_in_parts([(16, 0), (32, 0)]), problem(), device=DEVICE).outcome == "failed"


def test_a_config_that_is_dropped_for_one_launch_is_checked_on_the_other():
    verdict = kernelproof.check(copy_in_parts([(8, 0), (16, 1)], parts=(8, 32)), problem(), device=DEVICE)
    assert "wrong: add_whole_tiles(TILE=16" in str(verdict)
    assert verdict.wrong == 1


@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (lambda: triton.compiler.errors.CompileTimeAssertionFailure(None, None, "too wide"), "passed"),
        (lambda: triton.runtime.errors.PTXASError("too many registers"), "passed"),
        (lambda: triton.compiler.errors.CompilationError(None, None, "a typo"), "failed"),
        (lambda: AssertionError("not a static one"), "failed"),
    ],
    ids=["static_assert", "ptxas", "compilation", "assert"],
)
def test_only_the_errors_that_tritons_tuner_forgives_are_forgiven(error, outcome, place):
    def refuse(arguments):
        raise error()

    tuner = tuned(reset_to_zero=["y"])
    tuner.configs.insert(place, triton.Config({"TILE": 64}, pre_hook=refuse))
    assert kernelproof.check(copy_by(tuner, ENOUGH), problem(), device=DEVICE).outcome == outcome
