"""Secrets that the rule for numbers would miss, since they are letters or stand in a test's name.

These are addresses, hosts, unique ids, credentials and product codes.
"""

import functools
import re

from kernelproof.scrub.rules import Rules

_HEX = "[0-9A-Fa-f]"
_DOMAINS = """com net org io edu gov mil cloud dev ai eu uk de fr cn ca jp local localdomain internal intra intranet lan
    corp cluster svc arpa example invalid"""
_DOMAIN = "|".join(_DOMAINS.split())
_HOST = r"[A-Za-z\d_][\w.-]*+"
_QUOTED_OR_BARE = r"""(?<=")[^"]++|(?<=')[^']++|[^\s"',;]++"""
_IN_A_URL = r"""[^\s"'<>\])]"""

# Each cue here is a narrow sign and no word, so that many names can be cleared in one go.
EVERYWHERE = Rules(
    (r"\.0++\.0++\.0", r"(?<![\d.])(?<!ersion: )(?<!ersion )\d{1,3}(?:\.\d{1,3}){3}(?!\d|\.\d)"),  # IPv4.
    (
        rf"::(?<=(?<![a-z0]){_HEX}{{4}}::) :{_HEX}{{1,4}}+::",
        rf"(?<![^\W_]){_HEX}{{4}}(?::{_HEX}{{1,4}}){{0,6}}::(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{0,6}})?(?![^\W_])",
    ),
    (
        rf":{_HEX}++:{_HEX}++:{_HEX}",
        rf"(?<![^\W_]){_HEX}{{2,4}}+(?::{_HEX}{{1,4}}+){{3,}}(?![^\W_])",
    ),  # IPv6 in full, MAC and InfiniBand.
    (rf":{_HEX}{_HEX}\.0", rf"(?:{_HEX}{{4,8}}:)?{_HEX}{{2}}:{_HEX}{{2}}\.\d(?!\d)"),  # PCI.
    (rf"-{_HEX}{{12}}", rf"(?<![^\W_]){_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"),  # UUID.
    (rf"-(?<=gpu-){_HEX}", rf"(?<=GPU-){_HEX}{{8,}}"),
    ("://", r"""://(?P<it>(?:\S{1,2000}@)?(?:\[[\w:.%]*+\])?[^\s"'<>\])/]++)"""),  # With the user and the password.
    ("://", rf"://{_IN_A_URL}{{1,2000}}?\?(?P<it>{_IN_A_URL}++)"),
    (
        rf"\.(?:{_DOMAIN})(?![\w(-])",
        rf"(?<![\w-])[\w-]{{1,63}}+(?:(?:\.[\w-]{{1,63}}+){{1,8}}\.(?:{_DOMAIN})|\.(?:com|lan|corp))(?![\w(-])",
    ),
    # MI128x16 is the shape of a matrix instruction. A test's name may end before the blank in MI 300.
    (r"mi(?:[_-]?000|(?!\S))", r"(?<![A-Za-z])[Mm][Ii][ _-]?\d{3}(?!x?\d)[A-Za-z]{0,2}+(?![A-Za-z])"),
    # Tensile names its files and kernels after the chip's compute units, dies and PCI id.
    ("cu(?:0|(?<=0cu)) xc[cd]g?0", r"(?i)(?<![A-Za-z\d])(?:(?:cu|xcd|xcc|wgmxccg?)\d++|\d++cus?)(?![A-Za-z\d])"),
    (rf"_id{_HEX}{{4}}", rf"(?<=_)ID{_HEX}{{4}}(?![A-Za-z\d])"),
)

OUTSIDE_NAMES = Rules(
    ("://", rf"(?<!file)://(?P<it>(?:\S{{1,2000}}@)?{_IN_A_URL}++)"),  # A webhook's secret is its path.
    (
        "@",
        rf"(?<![\w.+-])[\w.+-]++(?::(?!//)[^\s@]{{1,200}}+)?@(?!gfx\d|sm_\d|plt\b){_HOST}",
    ),  # A login, or a mail address.
    (rf"-{_HEX}{_HEX}-", rf"(?<![^\W_]){_HEX}{{2}}(?:-{_HEX}{{2}}){{5}}(?![^\W_])"),  # MAC.
    (rf"\.{_HEX}{{4}}\.", rf"(?<![^\W_]){_HEX}{{4}}\.{_HEX}{{4}}\.{_HEX}{{4}}(?![^\W_])"),
    (
        "host hosts hostname node nodes nodename nodelist server addr address serial",
        r"""(?i)(?<![a-z])(?<!^--- )(?:hosts?|host_?name|nodes?|node_?name|nodelist|server|addr|address|serial)"""
        rf"""["']? ?[:=](?![:=])[ \t]*+["']?(?P<it>{_HOST})""",
    ),
    (
        "ssh sftp ping host hostname connecting connected connection connect",
        r"(?i)\b(?:(?:ssh|sftp|ping)(?>(?: -[\dANnqTtvXY]++| -\w [^\s@]++){0,30})|(?:on|resolve|unknown) host(?:name)?"
        rf"""|connect(?:ing|ed|ion)? to(?: host)?) ["']?(?P<it>{_HOST})""",
    ),
    ("linux srun", rf"(?:^Linux|\bsrun: error:) (?P<it>{_HOST})(?= \d++\.|: task)"),  # uname, and Slurm.
    ("slurmstepd", rf"\bslurmstepd-(?P<it>{_HOST})"),
    ("JOB STEP", rf"\*\*\* (?:JOB|STEP) [\d.]++ ON (?P<it>{_HOST})"),
    ("ready", r"\bNodes (?P<it>\S++) are ready for job"),
    ("scp rsync", rf"(?<= )(?P<it>{_HOST}):(?=[/~])"),
    (
        "token password passwd passphrase pass auth secret key apikey credential credentials",
        r"(?i)(?:(?<![a-z])(?:token|passw(?:or)?d|passphrase|auth|secret|credentials?)"
        r"|(?:api|access|private|secret)[_-]?key|(?-i:_PASS))"
        rf"""["']? ?[:=](?![:=])[ \t]*+["']?(?P<it>{_QUOTED_OR_BARE})""",
    ),
    ("token password key", r"--(?:token|password|api-key) ++(?P<it>\S++)"),
    ("curl", r" (?:-u|--user) ++(?P<it>\S++)"),
    ("authorization cookie", r"""(?i)\b(?:authorization|cookie)["']?: *+["']?(?P<it>[^"']++)"""),
    ("bearer", r"(?i)\bbearer ++(?P<it>[\w.~+/=-]++)"),
    ("ghp gho ghu ghs ghr pat hf glpat", r"\b(?:gh[pousr]_|github_pat_|hf_|glpat-)[\w-]{16,}"),
    ("::add-mask", r"::add-mask::(?P<it>.++)"),
)

# These are told from sizes, such as the B128 of a batch, by their very digits. N1_H100 is the shape of an image.
_NVIDIA_CODE = re.compile(rb"[ABGHLV](?<!\w.)[BH]?(?:[1-38]00|40S|(?<=GB)10)(?:\b|(?=_[SPN][XCV]))")
_NVIDIA_CUE = re.compile(rb"0(?:(?<=[ABGHLV][1-38]0)0|(?<=[ABGHLV]40)S|(?<=GB10))")


def exact_patterns(text: bytes, host: bytes) -> list[re.Pattern[bytes]]:
    """Return the patterns that need a line's own digits, if the text has their cues. `host` is in lower case."""
    patterns = []
    if _NVIDIA_CUE.search(text):
        patterns.append(_NVIDIA_CODE)
    if host and host in text.lower():
        patterns.append(_own_host(host))
    return patterns


@functools.cache
def _own_host(name: bytes) -> re.Pattern[bytes]:
    """Return the pattern of this machine's name, with any domain after it."""
    return re.compile(rb"(?<!\w)%s(?!\w)(?>(?:\.[\w-]++)*)" % re.escape(name), re.IGNORECASE)
