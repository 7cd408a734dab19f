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
_ESCAPE = re.compile(ESCAPE.pattern.encode(), re.VERBOSE)

# XML cannot hold a control character, so CTest and pytest spell it out. So do Python's repr, JSON and kernelproof.
_SPELLED = (
    (b"[NON-XML-CHAR-", re.compile(rb"\[NON-XML-CHAR-0x([01]?[0-9A-F])\]")),
    (b"#x", re.compile(rb"#x(1B)(?=[\[\](])")),
    (b"\\", re.compile(rb"\\(?:x|u00)(1[bB])(?=[\[(])")),
)


def without_escapes(text: bytes) -> bytes:
    """Remove terminal escapes, also where their control characters are spelled out, and NUL bytes."""
    for sign, spelled in _SPELLED:
        if sign[0] in text and sign in text:  # One byte is found many times faster than several.
            text = spelled.sub(_control_character, text)
    text = text.replace(b"\0", b"")
    return _ESCAPE.sub(b"", text) if b"\x1b" in text else text


def _control_character(spelled: re.Match[bytes]) -> bytes:
    character = bytes([int(spelled[1], 16)])
    return b" " if character.isspace() else character  # A line stays one line.
