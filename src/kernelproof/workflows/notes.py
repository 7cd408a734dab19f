"""Remarks for people, which must not mix with the data on stdout."""

import sys


def note(text: str) -> None:
    print(text, file=sys.stderr)
