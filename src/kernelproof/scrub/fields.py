"""Scrub texts that are no part of a stream: the fields of a record."""

import re
from collections.abc import Iterable, Sequence

from kernelproof.scrub.stream import Scrubber

_NO_BREAKS = str.maketrans("\r\n", "  ")


class Secrets:
    def __init__(self, patterns: Iterable[re.Pattern[str]] = (), *, host: str = "") -> None:
        self._patterns, self._host = list(patterns), host
        self._texts = {"": ""}  # Thousands of tests share a reason.

    def stream(self) -> Scrubber:
        return Scrubber(self._patterns, host=self._host)

    def text(self, text: str) -> str:
        if text not in self._texts:
            stream = self.stream()
            self._texts[text] = (stream.feed(text.encode(errors="replace")) + stream.close()).decode(errors="replace")
        return self._texts[text]

    def names(self, names: Sequence[str]) -> list[str]:
        """A name may hold any word or number. Only identities and the user's patterns go."""
        block = "".join(f"{name.translate(_NO_BREAKS)}\n" for name in names).encode(errors="replace")
        return self.stream().names(block).decode(errors="replace").split("\n")[:-1]

    def name(self, name: str) -> str:
        return name and self.names([name])[0]

    def allows_link(self, url: str) -> bool:
        """Any other host's name is a secret."""
        path = url.removeprefix("https://github.com/")
        return self.name(path) == path
