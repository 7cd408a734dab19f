"""`kernelproof doctor`: which chip is here, what could mislead a test on it, and whether a job may start."""

import itertools
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelproof.targets.blas import thread_limits
from kernelproof.targets.chip import Chip
from kernelproof.targets.chips import Chips, split_names
from kernelproof.targets.detect import RUNTIME_SOURCES, Sighting, Source, sight, sight_capture
from kernelproof.targets.examination import Examination, Remark, tally
from kernelproof.targets.gpu import CUDA, HIP, ROCR, Gpu
from kernelproof.targets.rocm_installs import rocm_installs
from kernelproof.targets.simulators import simulator_sign

_OVERRIDE = re.compile(r"HSA_OVERRIDE_GFX_VERSION(_\d+)?")
# These list the whole host, also the GPUs that a container was not given.
_WHOLE_HOST = (Source.AMDGPU_ARCH, Source.ENUMERATOR)


def examine(
    environment: Mapping[str, str],
    chips: Chips,
    *,
    wanted: Sequence[str] = (),
    one_gpu: bool = False,
    captures: Sequence[Path] = (),
) -> Examination:
    """Examine this machine, or the one that the `captures` come from."""
    accepted = {target.chip.name: target.features for target in chips.targets(wanted)} if wanted else {}
    sightings = _sight_all(environment, chips, captures)
    warnings, refusals, export = list[Remark](), list[Remark](), {}
    if one_gpu:
        variable = CUDA if any(each.source is Source.NVIDIA and each.reported for each in sightings) else ROCR
        export = _from_runner_name(environment, variable)
        for name, index in export.items():
            why = f"{name} is not one GPU index, so {index} is taken from RUNNER_NAME"
            warnings.append(
                Remark(
                    "runner-name",
                    why,
                    f"set {name}={index} in the runner's environment, so that later commands use it too",
                )
            )
            environment = {**environment, name: index}
            sightings = _sight_all(environment, chips, captures)
    simulator = simulator_sign(environment)
    trusted = [each for each in sightings if not simulator or each.source in RUNTIME_SOURCES]
    gpus = next((each.visible for each in trusted if each.reported), [])
    disputes = list(_disputes(trusted, chips))
    steppings = _misnamed_steppings(trusted, gpus, chips)
    misnamed = [_about_stepping(name, revision, early) for (name, revision), early in steppings.items()]
    warnings += [*disputes, *misnamed, *_about_gpus(sightings, gpus, chips), *_about_variables(environment)]
    if not captures:
        warnings += blas_warnings(os.cpu_count() or 1)
    if one_gpu:
        refusals += _not_one_gpu(environment, variable, gpus)
    if accepted:
        # A family or a vendor also selects a chip that is too new to have a row.
        unknown = (chips.detected(gpu.name).chip for gpu in gpus if gpu.name and not chips.find(gpu.name))
        accepted |= {chip.name: "" for chip in unknown if any(map(chip.is_in, split_names(wanted)))}
        # A wanted stepping that is misnamed is refused below, with the way to have it named correctly.
        wanted_steppings = {name for (name, _), early in steppings.items() if early.name in accepted}
        refusals += _other_chips(gpus, accepted, split_names(wanted), chips, ignored=wanted_steppings)
        if not refusals:
            refusals += _overridden_to_another(environment, gpus, chips)
        refusals += [
            Remark("target", f"the chip is not certain: {each.text}", each.fix) for each in disputes + misnamed
        ]
    targets = {gpu.target: chips.detected(gpu.target, simulator=bool(simulator)) for gpu in gpus if gpu.target}
    found = list(targets.values()) if gpus or captures else [chips.detected("cpu")]
    return Examination(found, gpus, sightings, warnings, refusals, export)


def _sight_all(environment: Mapping[str, str], chips: Chips, captures: Sequence[Path]) -> list[Sighting]:
    if captures:
        found = [sight_capture(path, environment, chips) for path in captures]
        return sorted(found, key=lambda each: list(Source).index(each.source))
    with ThreadPoolExecutor(len(Source)) as pool:
        return list(pool.map(lambda source: sight(source, environment, chips), Source))


def _disputes(sightings: Sequence[Sighting], chips: Chips) -> Iterator[Remark]:
    def names(gpus: Sequence[Gpu]) -> list[str]:
        """Without the stepping, which not every source knows."""
        return sorted(chips.detected(gpu.name).chip.base_name for gpu in gpus)

    heard = [each for each in sightings if not each.silence and all(gpu.target for gpu in each.reported)]
    for first, second in itertools.combinations(heard, 2):
        if Source.TORCH in (first.source, second.source):
            # torch is built for one vendor, and need not see the other's GPUs.
            torch, other = (first, second) if first.source is Source.TORCH else (second, first)
            if torch.visible and torch.visible[0].name.startswith("sm_") != (other.source is Source.NVIDIA):
                continue
        elif Source.NVIDIA in (first.source, second.source):
            continue
        if second.source in _WHOLE_HOST:
            ours, theirs = first.visible, second.reported
            agree = set(names(ours)) <= set(names(theirs))
        else:
            ours, theirs = first.visible, second.visible
            both_runtimes = (first.source, second.source) == (Source.ROCMINFO, Source.TORCH)
            agree = tally(ours) == tally(theirs) if both_runtimes else names(ours) == names(theirs)
        if not agree:
            text = f"{first.source} says {tally(ours)}, and {second.source} says {tally(theirs)}"
            yield Remark(
                "sources-disagree", text, "look for an override, a second install, or a device you cannot open"
            )


def _misnamed_steppings(
    sightings: Sequence[Sighting], gpus: Sequence[Gpu], chips: Chips
) -> dict[tuple[str, int | None], Chip]:
    """Find the early steppings that are reported under the later one's name, by that name and their revision.

    Such a chip loads the later stepping's kernels, with no error.
    """
    plain = {gpu.name for gpu in gpus}
    seen = {(gpu.name, gpu.revision) for each in sightings for gpu in each.visible if gpu.name in plain}
    return {pair: early for pair in seen if (early := chips.stepping_at(*pair)) and early.stepping}


def _about_stepping(name: str, revision: int | None, early: Chip) -> Remark:
    text = f"this is revision {revision} of {name}, which is {early.name}, so it would load the wrong kernels"
    needs = early.stepping and early.stepping.needs
    return Remark("wrong-stepping", text, f"set {needs}" if needs else f"use a runtime that knows {early.name}")


def _about_gpus(sightings: Sequence[Sighting], gpus: Sequence[Gpu], chips: Chips) -> Iterator[Remark]:
    names = list(dict.fromkeys(gpu.name for gpu in gpus))
    for name in names:
        if not name:
            yield Remark("no-target", "no source names the target of a GPU", "install rocminfo, or a newer driver")
        elif chips.find(name) is None:
            yield Remark("unknown-chip", f"nothing is known of {name}", "describe it in a file, and give --chips FILE")
    if len(names) > 1:
        text = f"GPUs of {len(names)} kinds are visible, and rules are applied for the first, {names[0]}"
        yield Remark("mixed-gpus", text, f"leave one kind visible, with {gpus[0].variable or ROCR}")
    if not gpus and any(each.reported for each in sightings):
        yield Remark(
            "gpus-hidden",
            "there are GPUs, and none is visible",
            f"check {ROCR}, {HIP} and {CUDA}; the last two index only the GPUs that {ROCR} leaves visible",
        )
    for each in sightings:
        if each.silence and not each.absent and (gpus or "denied" in each.silence):
            yield Remark("source-failed", f"{each.source}: {each.silence}", "run it yourself to see why")


def _about_variables(environment: Mapping[str, str]) -> Iterator[Remark]:
    for name, value in environment.items():
        if value and _OVERRIDE.fullmatch(name):
            text = f"{name}={value} makes the runtime load the kernels of another chip"
            yield Remark("version-overridden", text, "unset it to test this chip's own kernels")
    if sign := simulator_sign(environment):
        yield Remark("simulator", f"{sign}, so kernels run on a simulator", "unset it to use the hardware")
    if len(installs := rocm_installs(environment)) > 1:
        places = "; ".join(f"{root} ({', '.join(dict.fromkeys(ways))})" for root, ways in installs.items())
        yield Remark("two-installs", f"ROCm comes from {len(installs)} installs: {places}", "point them all at one")


def blas_warnings(cpus: int) -> Iterator[Remark]:
    for file, limit in thread_limits().items():
        if limit < cpus:
            text = f"{file} is built for {limit} threads, and this host has {cpus} CPUs: more callers can crash it"
            yield Remark("blas-threads", text, f"set OPENBLAS_NUM_THREADS and OMP_NUM_THREADS to {limit} or less")


def _names_one_gpu(environment: Mapping[str, str], variable: str) -> bool:
    """HIP's variables do not count beside ROCr's: a program that calls the runtime itself ignores them."""
    return bool(re.fullmatch(r"[0-9]+|(GPU|MIG)-[\w-]+", environment.get(variable, "").strip()))


def _from_runner_name(environment: Mapping[str, str], variable: str) -> dict[str, str]:
    runner = re.search(r"-gpu([0-9]+)$", environment.get("RUNNER_NAME", ""))
    return {variable: str(int(runner[1]))} if runner and not _names_one_gpu(environment, variable) else {}


def _not_one_gpu(environment: Mapping[str, str], variable: str, gpus: Sequence[Gpu]) -> Iterator[Remark]:
    state = f"is {environment[variable]!r}" if variable in environment else "is not set"
    if not _names_one_gpu(environment, variable):
        text = f"{variable} {state}, and RUNNER_NAME does not end in -gpuN"
        yield Remark("one-gpu", text, f"set it to exactly one GPU index, as in {variable}=0")
    elif len(gpus) != 1:
        yield Remark("one-gpu", f"{variable} {state}, and {len(gpus)} GPUs are visible", "name a GPU that is there")


def _overridden_to_another(environment: Mapping[str, str], gpus: Sequence[Gpu], chips: Chips) -> Iterator[Remark]:
    """The runtime obeys the override, though the source that named the chip may not have."""
    value = environment.get("HSA_OVERRIDE_GFX_VERSION", "").strip()
    if version := re.fullmatch(r"([0-9]{1,3})\.([0-9]{1,3})\.([0-9]{1,3})", value):
        name = f"gfx{int(version[1])}{int(version[2]):x}{int(version[3]):x}"
        if any(gpu.name.startswith("gfx") and chips.detected(gpu.name).chip.base_name != name for gpu in gpus):
            yield Remark("target", f"HSA_OVERRIDE_GFX_VERSION makes the runtime load the kernels of {name}", "unset it")


def _other_chips(
    gpus: Sequence[Gpu], accepted: Mapping[str, str], wanted: Sequence[str], chips: Chips, *, ignored: Collection[str]
) -> Iterator[Remark]:
    """Refuse each chip that is not wanted. A feature counts where both sides state it."""
    for text in dict.fromkeys([gpu.target for gpu in gpus] or ["cpu"]):
        target = chips.detected(text)
        if target.chip.name in ignored:
            continue
        features = accepted.get(target.chip.name)
        opposite = re.findall(r"\w+[+-]", (features or "").translate(str.maketrans("+-", "-+")))
        if features is None or any(feature in target.features for feature in opposite):
            here = "no GPU is visible" if not gpus else f"the chip is {text or 'not named'}"
            yield Remark("target", f"{here}, and {' or '.join(wanted)} is wanted", "run this on another machine")
