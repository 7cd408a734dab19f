"""Flags that mean the same in several commands."""

from typing import Annotated

import typer

Inputs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT...",
        show_default=False,
        help="A problem, a suite (smoke, edges), or a file: problems, a YAML case list, or bench commands and logs.",
    ),
]
Keyword = Annotated[str | None, typer.Option("-k", metavar="TEXT", help="Keep the tests whose id contains TEXT.")]
Seed = Annotated[int, typer.Option(metavar="N", help="The same seed gives the same data.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on each line.")]
