"""Make users' text stay text where a program would obey it."""

import json
import re

# Each starts with a fixed character, which Python finds quickly.
_LINE_COMMANDS = [(re.compile(rf"{end}(?=[^\S\r\n]*+::)"), f"{end}| ") for end in "\n\r"]
_INLINE_COMMAND = re.compile(r"##(?=(?:vso|teamcity)?\[)")
_MASK_REQUEST = re.compile(r"(^[ \t|]*+::add-mask::|##\[add-mask\])[^\r\n]++", re.MULTILINE)
_MARKUP_COMMAND = re.compile(r"(\n[^\S\n]*+)::")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def in_a_log(text: str) -> str:
    """Make text that neither a terminal nor a CI service obeys."""
    return without_commands(printable(text))


def without_commands(text: str) -> str:
    """Disarm what a CI service obeys: `::` at the start of a line, and `##[` or its kin anywhere.

    A request to mask a secret is disarmed too, so the secret must not be shown in its place.
    """
    if "add-mask" in text:
        text = _MASK_REQUEST.sub(r"\1***", text)
    text = "\n" + _INLINE_COMMAND.sub("## ", text)
    for command, disarmed in _LINE_COMMANDS:
        text = command.sub(disarmed, text)
    return text[1:]


def in_a_cell(text: str) -> str:
    """Escape text that a spreadsheet would take for a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def printable(text: str) -> str:
    """Spell out, as in `\\x1b`, what XML forbids, what drives a terminal and what reorders a line."""
    if text.isprintable():
        return text
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def on_one_line(text: str, most: int | None = None) -> str:
    text = text if most is None or len(text) <= most else f"{text[:most]}..."
    return text if text.isprintable() else printable(text).replace("\n", "\\n").replace("\t", "\\t")


def in_a_code_span(text: str) -> str:
    """Put text in a Markdown code span. Outside one, GitHub links a name after `@` even if it is escaped."""
    text = on_one_line(text).strip()
    fence = _fence(text, least=1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`" if text else ""


def in_a_table_cell(text: str) -> str:
    """Put text in a cell of a Markdown table.

    Readers disagree on a backslash before an escaped bar, so a blank parts the two.
    """
    return in_a_code_span(text).replace("\\|", "\\ |").replace("|", "\\|")


def in_a_code_block(text: str) -> str:
    fence = _fence(text, least=3)
    return f"{fence}text\n{printable(text)}\n{fence}"


def _fence(text: str, *, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def markup_in_a_log(markup: str) -> str:
    """Disarm a CI service's commands in HTML or XML, whose own reader still gets the text unchanged."""
    return _MARKUP_COMMAND.sub(r"\1&#58;:", _INLINE_COMMAND.sub("#&#35;", markup))


def json_line(value: object) -> str:
    """Write JSON as one line of ASCII that no CI service obeys, and whose own reader gets the text unchanged."""
    line = json.dumps(value, separators=(",", ":"), default=_to_builtins)
    return _INLINE_COMMAND.sub(r"#\\u0023", line)


def _to_builtins(value: object) -> object:
    import msgspec  # Late, since every command starts with this module.

    return msgspec.to_builtins(value)


def is_link(url: str) -> bool:
    return bool(re.fullmatch(r"https?://[\w.:/%?&=+~-]+", url, re.ASCII))
