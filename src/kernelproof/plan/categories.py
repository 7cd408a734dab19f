"""ROCm's `test_categories.yaml`, whose categories are named filters for a gtest program."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kernelproof.config.text import read_text, split_words
from kernelproof.config.yaml_nodes import Node, load_foreign_yaml
from kernelproof.errors import InputError, about, unknown

recognise = re.compile(r"^[\"']?test_categories[\"']?[ \t]*:", re.MULTILINE).search
REFERENCE = re.compile(r"([^:*]+\.ya?ml)(?::(.*))?", re.IGNORECASE)  # FILE.yaml:NAME, in place of a filter.
_GPU_KEY = re.compile(r"exclude_gpu_(gfx\w+?)(?:_(windows|linux))?")
_PATTERN = re.compile(r"[\w*?./-]+", re.ASCII)
_KEYS = ("description", "test_patterns", "exclude", "exclude_linux", "exclude_windows", "labels", "extra_args")


@dataclass(frozen=True, slots=True)
class Category:
    filter: str  # As --gtest_filter takes it.
    arguments: tuple[str, ...]
    variables: tuple[tuple[str, str], ...]
    source: str  # Its file and line.


def find_category(reference: str, chip: Callable[[], str]) -> Category | None:
    """Return the category that `FILE.yaml:NAME` stands for, or None if the text is an ordinary filter."""
    if not (parts := REFERENCE.fullmatch(reference)):
        return None
    categories = read_categories(Path(parts[1]), chip)
    if not parts[2]:
        raise InputError(f"{reference} names no category; write {parts[1]}:NAME, with one of {', '.join(categories)}")
    if parts[2] not in categories:
        raise InputError(f"{parts[1]}: {unknown('category', parts[2], categories)}")
    return categories[parts[2]]


def read_categories(path: Path, chip: Callable[[], str]) -> dict[str, Category]:
    """Read the categories that have patterns. `chip` is asked for a name only if the file excludes tests by chip."""
    root, *_ = load_foreign_yaml(read_text(path), lambda line: f"{path}:{line}") or [Node(1, "")]
    environment = _mapping(root.get("execution_settings"), "environment", path)
    variables = tuple((name, _text(value, path)) for name, value in environment.items())
    on_chip, chip_labels = _excluded_on_chip(root, path, chip)
    categories = {}
    for name, node in _mapping(root, "test_categories", path).items():
        if not (patterns := _patterns(node.get("test_patterns"), path)):
            if isinstance(node.value, dict) and (others := sorted(node.value.keys() - _KEYS)):
                raise InputError(f"{path}:{node.line}: {unknown(f'key of {name}', others[0], _KEYS)}")
            continue
        excluded = _patterns(node.get("exclude"), path) + _patterns(node.get("exclude_linux"), path)
        if name in chip_labels:
            excluded += on_chip
        text = ":".join(patterns)
        if excluded:
            text += "-" + ":".join(dict.fromkeys(excluded))
        categories[name] = Category(text, _arguments(node.get("extra_args"), path), variables, f"{path}:{node.line}")
    if not categories:
        raise InputError(f"{path} has no category with test_patterns under test_categories; add one")
    return categories


def _excluded_on_chip(root: Node, path: Path, chip: Callable[[], str]) -> tuple[list[str], set[str]]:
    """Return the patterns of every `exclude_gpu` entry for this chip, and the categories that they are for."""
    patterns: list[str] = []
    labels: set[str] = set()
    for key, node in _mapping(root, "exclude_gpu", path).items():
        if (parts := _GPU_KEY.fullmatch(key)) is None or parts[2] == "windows":
            continue
        start, wildcard, _ = parts[1].partition("X")  # gfx11X is every chip whose name starts with gfx11.
        if chip() == start or (wildcard and chip().startswith(start)):
            patterns += _patterns(node.get("test_patterns"), path)
            labels.update(_text(label, path) for label in node.get("labels").items)
    return patterns, labels


def _mapping(parent: Node, key: str, path: Path) -> dict[str, Node]:
    node = parent.get(key)
    if isinstance(node.value, dict):
        return node.value
    if node.value not in ("", "null", "~", []):
        raise InputError(f"{path}:{node.line}: {key} must be a mapping; write NAME: VALUE on the lines below it")
    return {}


def _patterns(node: Node, path: Path) -> list[str]:
    """Read a list of patterns. It may hold lists, which anchors put there."""
    if isinstance(node.value, list):
        return [pattern for item in node.value for pattern in _patterns(item, path)]
    text = _text(node, path)
    if text in ("", "null", "~"):
        return []
    if not _PATTERN.fullmatch(text):
        raise InputError(f"{path}:{node.line}: {text[:80]!r} is not a gtest pattern; use letters, digits and * ? . / _")
    return [text.replace("-", "?")]  # A filter cannot escape a hyphen.


def _arguments(node: Node, path: Path) -> tuple[str, ...]:
    if isinstance(node.value, list):
        return tuple(_text(item, path) for item in node.value)
    text = _text(node, path)
    with about(f"{path}:{node.line}"):
        return () if text in ("null", "~") else split_words(text)


def _text(node: Node, path: Path) -> str:
    if not isinstance(node.value, str):
        raise InputError(f"{path}:{node.line}: one value is expected here; put it in quotes")
    return node.value
