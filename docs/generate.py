"""Write the pages of docs/reference/ that come from the code's own definitions. `make docs` runs this."""

import contextlib
import inspect
import os
import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

import typer.main

from kernelproof.cli import app
from kernelproof.errors import InputError
from kernelproof.numerics.formats import FORMATS, parse_format
from kernelproof.ops import REGISTRY, all_operations
from kernelproof.ops.key_values import listed, spell
from kernelproof.ops.schema import Derived

REFERENCE = Path(__file__).parent / "reference"
NOTICE = "<!-- `make docs` writes this page. Edit {} instead. -->"

COMMANDS_OPENING = """\
# Commands

This page lists every command and flag, with the same texts as `kernelproof COMMAND --help`. [Backends](backends.md)
says what `--backend` calls, and [Results](results.md) explains the output, the outcomes, the exit codes and the run
folder.

```sh
kernelproof run smoke --out results
```"""

KEYS_OPENING = f"""\
# Keys

A [problem](glossary.md) is the name of an operation with values for its keys. This page lists every key of every
built-in operation. [Problems](problems.md) explains the formulas, layouts and conventions behind them, and what it
means that a key [*declares*](problems.md#declared-arithmetic) something.

```sh
kernelproof run attention:heads=8,len=300,dim=64,dtype=bf16,causal=1
```

| Kind of value | How it is written |
|---|---|
| A count | A whole number from 0 to 2^48, written out or as in `2^31+1` |
| A number | 0, or a number whose magnitude is from 2^-60 to 2^60, such as `-1`, `0.5` or `1e-3` |
| Sizes | One to three counts joined by `x`, as in `56x56` |
| A type | {listed(FORMATS)}. Other common names, such as `float16`, `fp16`, `half` and `f16_r`, work too |"""


def commands_page():
    commands = typer.main.get_command(app).commands
    summary = [[f"[`{name}`](#kernelproof-{name})", command.short_help] for name, command in commands.items()]
    blocks = [NOTICE.format("the help texts in src/kernelproof/cli/"), COMMANDS_OPENING]
    blocks.append(_table(["Command", "What it does"], summary))
    for name, command in commands.items():
        example = command.epilog.partition("Example: ")[2]
        rows = [_parameter_cells(each) for each in command.params if not each.hidden]
        blocks.append(f"## `kernelproof {name}`")
        blocks += [_wrapped(_linked(_with_flags_as_code(each))) for each in command.help.split("\n\n")]
        blocks += [f"```console\n$ {example}\n```", _table(["Argument or flag", "Meaning"], rows)]
    return "\n\n".join(blocks) + "\n"


def _parameter_cells(parameter):
    sentences = [_with_flags_as_code(parameter.help)]
    if parameter.param_type_name == "argument":
        usage = parameter.metavar + ("..." if parameter.nargs == -1 else "")
        return [f"`{usage}`" if parameter.required else f"`[{usage}]`", sentences[0]]
    if parameter.required:
        sentences.append("Required.")
    elif not parameter.is_flag and parameter.default not in (None, ""):
        unit = " seconds" if parameter.metavar == "TIME" else ""
        sentences.append(f"Default: `{parameter.default}`{unit}.")
    if parameter.multiple:
        sentences.append("May be repeated.")
    value = "" if parameter.is_flag else f" {parameter.metavar}"
    return [", ".join(f"`{flag}{value}`" for flag in parameter.opts), " ".join(sentences)]


def _with_flags_as_code(text):
    return re.sub(r"(?<= )--[a-z-]+", r"`\g<0>`", text)


def keys_page():
    for op in all_operations():
        _require_descriptions(op)
    blocks = [NOTICE.format("the definitions of the keys in src/kernelproof/ops/"), KEYS_OPENING]
    for op in REGISTRY.values():
        blocks += [f"## `{op.name}`", _docstring(op.problem_class), *_keys_table(op.schema.keys.values())]
        for other in dict.fromkeys(op.specialised_by.values()):
            blocks += _specialised(op, other)
    return "\n\n".join(blocks) + "\n"


def _require_descriptions(op):
    name = op.problem_class.__name__
    if not op.problem_class.__doc__:
        sys.exit(f"the class {name} has no docstring; give it one, which opens the section of {op.name} in keys.md")
    for key in op.schema.keys.values():
        if key.parse is not parse_format and not hasattr(key.parse, "accepted_values"):
            sys.exit(f'the parser of {name}\'s key {key.name} does not say what it takes; mark it `@accepts("...")`')


def _specialised(op, other):
    """The section of an operation that some keys select under the name of `op`."""
    own, shared = [], []
    for key in other.schema.keys.values():
        is_shared = key.name in op.schema.keys and _cells([key]) == _cells([op.schema.keys[key.name]])
        (shared if is_shared and not _is_per_operand(key) else own).append(key)
    title = " ".join(re.findall("[A-Z][a-z]+", other.problem_class.__name__)).capitalize()
    if op.name not in title:
        title += f" {op.name}"
    names = listed([key.name for key in shared])
    selection = f"It takes only the keys of the next table, and these keys of a plain `{op.name}`: {names}."
    return [f"### {title}", _docstring(other.problem_class), _wrapped(selection), *_keys_table(own)]


def _is_per_operand(key):
    return bool(key.operand) and " X" in key.description


def _keys_table(keys):
    """A row for each key, but only one for a family of keys such as `pad_q`, `pad_k` and `pad_v`."""
    families = defaultdict(list)
    for key in keys:
        families[key.description if _is_per_operand(key) else key.name].append(key)
    rows = sorted(families.values(), key=lambda family: _is_per_operand(family[0]))
    blocks = [_table(["Key", "Values", "Default", "Meaning"], map(_cells, rows))]
    if len(rows[-1]) > 1:
        blocks.append(_wrapped(f"X is one of these operands: {listed(_suffixes(rows[-1]))}."))
    return blocks


def _cells(family):
    first = family[0]
    values = "a type" if first.parse is parse_format else first.parse.accepted_values
    if len(family) == 1:
        return [f"`{first.name}`", values, _default(first), first.description]
    by_default = defaultdict(list)
    for key, suffix in zip(family, _suffixes(family), strict=True):
        by_default[_default(key)].append(suffix)
    *special, usual = by_default
    default = "".join(f"{each} for {listed(by_default[each])}; else " for each in special) + usual
    return [f"`{_prefix(family)}X`", values, default, first.description]


def _prefix(family):
    return os.path.commonprefix([key.name for key in family])  # noqa: RUF071  These are no paths.


def _suffixes(family):
    return [key.name.removeprefix(_prefix(family)) for key in family]


def _default(key):
    if key.is_required:
        return "required"
    if isinstance(key.default, Derived):
        return key.default.description
    with contextlib.suppress(InputError):
        key.parse(spell(key.default))
        return f"`{spell(key.default)}`"
    return "not set"


def _table(header, rows):
    lines = ["| " + " | ".join(_linked(cell).replace("|", "\\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def _docstring(documented):
    return _wrapped(_linked(inspect.getdoc(documented)))


def _wrapped(text):
    return textwrap.fill(" ".join(text.split()), 120, break_long_words=False, break_on_hyphens=False)


def _linked(text):
    """Turn the paths of the manual's pages into links."""
    text = re.sub(r"\bdocs/(\w+/([\w-]+\.md))", r"[\2](../\1)", text)
    return text.replace("(../reference/", "(")


PAGES = {"commands.md": commands_page, "keys.md": keys_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (REFERENCE / name).write_text(page(), encoding="utf-8")
