"""What drives a terminal, and shows nothing. It could split a secret, a verdict or a name."""

import re

ESCAPE = re.compile(
    r"""\x1b (?:
        \[ [0-?]*+ [ -/]*+ [@-~]  # CSI: colours and the cursor.
        | [\]PX^_] [^\x07\x1b\r\n]*+ (?:\x07|\x1b\\)  # OSC and its kin: titles and links.
        | [ -/]*+ [0-~]  # Character sets, and the other short ones.
    ) \x0f?  # Under screen and tmux, `tput sgr0` ends with this.
    """,
    re.VERBOSE,
)
