"""Make users' text stay text where a program would obey it."""

import json
import re

import msgspec

_WORKFLOW_COMMAND = re.compile(r"(?:^|(?<=[\r\n]))(?=[^\S\r\n]*+::)")
_MARKUP_COMMAND = re.compile(r"(\n[^\S\n]*+)::")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def in_a_log(text: str) -> str:
    """A GitHub runner obeys `::` at the start of a line, and `##[` anywhere."""
    text = text.replace("##[", "## [")
    return _WORKFLOW_COMMAND.sub("| ", text) if "::" in text else text


def in_a_cell(text: str) -> str:
    """A spreadsheet would take these for formulas."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def printable(text: str) -> str:
    """What XML forbids, what drives a terminal and what reorders a line are spelled out, as `\\x1b`."""
    if text.isprintable():
        return text
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def on_one_line(text: str, most: int | None = None) -> str:
    text = text if most is None or len(text) <= most else f"{text[:most]}..."
    return text if text.isprintable() else printable(text).replace("\n", "\\n").replace("\t", "\\t")


def in_a_code_span(text: str) -> str:
    """Only code is safe in Markdown: GitHub links a name after `@` even where a backslash escapes it."""
    text = on_one_line(text).strip()
    fence = _fence(text, least=1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`" if text else ""


def in_a_table_cell(text: str) -> str:
    """Readers of Markdown disagree on a backslash before an escaped bar, so a blank parts them."""
    return in_a_code_span(text).replace("\\|", "\\ |").replace("|", "\\|")


def in_a_code_block(text: str) -> str:
    fence = _fence(text, least=3)
    return f"{fence}text\n{printable(text)}\n{fence}"


def _fence(text: str, *, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def markup_in_a_log(markup: str) -> str:
    """As `in_a_log`, for HTML or XML, whose reader gets the text unchanged."""
    return _MARKUP_COMMAND.sub(r"\1&#58;:", markup.replace("##[", "##&#91;"))


def json_line(value: object) -> str:
    """As `in_a_log`, for JSON, whose reader gets the text unchanged. It is ASCII, so any locale can print it."""
    return json.dumps(value, separators=(",", ":"), default=msgspec.to_builtins).replace("##[", "##\\u005b")


def is_link(url: str) -> bool:
    return bool(re.fullmatch(r"https?://[\w.:/%?&=+~-]+", url, re.ASCII))
