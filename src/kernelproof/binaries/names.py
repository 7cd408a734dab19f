"""The targets that file names, folders and labels stand for, and whether code for one runs on another."""

import re

from kernelproof.targets.chip import FEATURE, SETTINGS, features, target_id
from kernelproof.targets.chips import Chips

_TOKEN = re.compile(rf"(?:^|[._-])(gfx\d[a-z0-9]*(?:-(?!{FEATURE})[a-z0-9]+)*|sm_\d+(?=[af]?(?:[._-]|$)))")
FOLDER = re.compile(rf"gfx[a-z0-9]+(-(?!{FEATURE})[a-z0-9]+)*")
_SPECIFIC = re.compile(r"(?<=_\d\d)a$|(?<=_\d\d\d)a$")


def processor(target: str) -> str:
    return target.partition(":")[0]


def named_target(name: str, chips: Chips, folder: str = "") -> str | None:
    """As a target ID. What follows a chip after a dash belongs to it only if that makes a known name, or `folder`."""
    if not (found := [*_TOKEN.finditer(name)]):
        return None
    words = found[-1][1].split("-")
    longest = ("-".join(words[:count]) for count in range(len(words), 1, -1))
    chip = next((each for each in longest if each == folder or chips.find(each) or chips.members(each)), words[0])
    settings = re.match(SETTINGS, name[found[-1].start(1) + len(chip) :])
    return target_id(chip, features(settings[0] if settings else ""))


def agree(first: str, second: str, chips: Chips) -> bool:
    """One processor, and no feature that both state differs."""
    one, other = (
        chip.name if (chip := chips.find(each)) else _SPECIFIC.sub("", processor(each)) for each in (first, second)
    )
    settings = features(second)
    return one == other and (
        all(settings.get(key, sign) == sign for key, sign in features(first).items())
        or chips.detected(one).chip.ignores_features
    )


def runs_on(built: str, target: str, chips: Chips) -> bool:
    name, wanted = processor(built), processor(target)
    if (ours := re.fullmatch(r"(sm|compute)_(\d+)(a?)", name)) and (theirs := re.fullmatch(r"sm_(\d+)", wanted)):
        if ours[3]:
            return ours[2] == theirs[1]
        # The driver compiles PTX for any later chip, and a cubin runs on later ones of its generation.
        return int(ours[2]) <= int(theirs[1]) and (ours[1] == "compute" or int(ours[2]) // 10 == int(theirs[1]) // 10)
    return agree(built.replace(name, wanted) if wanted in chips.members(name) else built, target, chips)
