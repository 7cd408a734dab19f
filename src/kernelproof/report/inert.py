"""Make users' text stay text where a program would obey it."""

import re

_WORKFLOW_COMMAND = re.compile(r"(?:^|(?<=[\r\n]))(?=[^\S\r\n]*+::)")


def in_a_log(text: str) -> str:
    """A GitHub runner obeys `::` at the start of a line, and `##[` anywhere."""
    text = text.replace("##[", "## [")
    return _WORKFLOW_COMMAND.sub("| ", text) if "::" in text else text


def in_a_cell(text: str) -> str:
    """A spreadsheet would take these for formulas."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
