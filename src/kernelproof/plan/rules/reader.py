"""Read the `expect:` list of a file."""

import contextlib
import datetime
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from kernelproof.config.text import SWITCHES, parse_duration, read_text
from kernelproof.config.yaml_nodes import Node, load_yaml
from kernelproof.errors import InputError, unknown
from kernelproof.numerics.declarations import parse_declarations
from kernelproof.plan.rules.conditions import COMPARISONS, Choice, Comparison, Where, Which
from kernelproof.plan.rules.flakiness import DEFAULT_RATE, parse_rate
from kernelproof.plan.rules.rule import Override, Rule, Verb
from kernelproof.results.outcome import ALLOWABLE, Outcome
from kernelproof.targets.chips import Chips

if TYPE_CHECKING:
    from kernelproof.ops.base import Op

recognise = re.compile(r"^expect[ \t]*:|^[ \t]*-[ \t]*\{?[ \t]*when[ \t]*:", re.MULTILINE | re.IGNORECASE).search
_EXAMPLE = '- {when: {target: gfx120X, m: "<16"}, xfail: NaN from autotuned kernels}'
_VERBS = (Verb.SKIP, Verb.XFAIL, Verb.FLAKY)
_KEYS = ("when", *_VERBS, "symptom", "rate", "allow", "override", "reason", "until")
_CONDITIONS = ("target", "simulator", "suite", "backend", "version", "id", "op")
_COMPARISON = re.compile(rf"(?:%([0-9]{{1,18}}))?({'|'.join(COMPARISONS)})(.+)")


def read_rules(paths: Sequence[Path], chips: Chips, names: Sequence[str] = ()) -> list[Rule]:
    """Read files of rules. `names` are what the rules' places call the files, if that is not their paths."""
    rules: list[Rule] = []
    for path, name in zip(paths, names or map(str, paths), strict=True):
        root = load_yaml(read_text(path), name)
        if root is not None and root.get("known bugs").value:
            raise InputError(
                f"{name}:{root.line}: these are hipBLASLt's known bugs, and not kernelproof's rules; they apply "
                "without --rules to any test YAML that includes this file"
            )
        if root is None or not (
            isinstance(root.value, list) or list(root.value) == ["expect"] or root.get("steps").value
        ):
            raise InputError(
                f"{name}:{root.line if root else 1}: expected only a list under `expect:`, such as: {_EXAMPLE}"
            )
        rules += rules_in(root.get("expect") if isinstance(root.value, dict) else root, name, chips)
    return rules


def rules_in(node: Node, file: str, chips: Chips) -> list[Rule]:
    return list(map(_Reader(file, chips).rule, node.items))


def parse_date(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise InputError(f"{text[:80]!r} is not a date; write it as 2027-02-01") from None


class _Placed(InputError):
    """It has its file and line."""


class _Reader:
    def __init__(self, name: str, chips: Chips) -> None:
        self._name, self._chips = name, chips

    @contextlib.contextmanager
    def _at(self, node: Node) -> Iterator[None]:
        try:
            yield
        except _Placed:
            raise
        except InputError as error:
            raise _Placed(f"{self._name}:{node.line}: {error}") from None

    def _mapping(self, node: Node, what: str, keys: Sequence[str] = ()) -> dict[str, Node]:
        with self._at(node):
            if not isinstance(node.value, dict) or not node.value:
                raise InputError(f"{what} must be a mapping that is not empty, as in: {_EXAMPLE}")
            for key, value in node.value.items():
                with self._at(value):
                    if keys and key not in keys:
                        raise unknown(f"key of {what}", key, keys)
            return node.value

    def _texts(self, node: Node, key: str) -> tuple[str, ...]:
        with self._at(node):
            if not node.items or not all(isinstance(each.value, str) and each.value.strip() for each in node.items):
                raise InputError(f"{key} needs a value, or a flat list of at least one")
            return tuple(str(each.value).strip() for each in node.items)

    def _text(self, node: Node, key: str) -> str:
        with self._at(node):
            if not isinstance(node.value, str) or not node.value.strip():
                raise InputError(f"{key} needs one value; put it in quotes if it has a comma or a colon")
            return " ".join(node.value.split())

    def rule(self, node: Node) -> Rule:
        given = self._mapping(node, "a rule", _KEYS)
        verbs = [verb for verb in _VERBS if verb in given]
        with self._at(node):
            if len(verbs) > 1 or not (verbs or given.keys() & {"allow", "override"}):
                raise InputError("a rule needs exactly one of skip, xfail and flaky, or else allow or override")
            if "symptom" in given and verbs != [Verb.XFAIL]:
                raise InputError("symptom applies only to an xfail rule; add xfail, or remove symptom")
            if "rate" in given and verbs != [Verb.FLAKY]:
                raise InputError("rate is how often a flaky test may fail; give flaky too, or leave it out")
            reasons = [self._text(given[key], key) for key in ("reason", *verbs) if key in given]
            if any(text.lower() in ("false", "no") for text in reasons):
                raise InputError(f"{verbs[0] if verbs else 'reason'} takes a reason; to turn the rule off, remove it")
            if not (reasons := [text for text in reasons if text.lower() not in SWITCHES]):
                raise InputError(f"this rule has no reason; say why, as in {verbs[0] if verbs else 'reason'}: TEXT")
        with self._at(node.get("until")):
            until = parse_date(self._text(given["until"], "until")) if "until" in given else None
        with self._at(node.get("rate")):
            rate = parse_rate(self._text(given["rate"], "rate")) if "rate" in given else DEFAULT_RATE
        when = self._mapping(node.get("when"), "when")
        symptoms = self._texts(given["symptom"], "symptom") if "symptom" in given else ()
        return Rule(
            source=f"{self._name}:{node.line}",
            reason=reasons[0],
            verb=verbs[0] if verbs and not symptoms else None,
            symptoms=tuple(map(str.lower, symptoms)),
            rate=rate,
            allows=self._allows(given["allow"]) if "allow" in given else (),
            override=self._override(given["override"]) if "override" in given else Override(),
            until=until,
            where=self._where(when),
            which=self._which(when),
        )

    def _allows(self, node: Node) -> tuple[Outcome, ...]:
        names = [name.lower() for name in self._texts(node, "allow")]
        with self._at(node):
            for name in set(names) - ALLOWABLE:
                raise unknown("outcome to allow", name, sorted(ALLOWABLE))
        return tuple(map(Outcome, names))

    def _override(self, node: Node) -> Override:
        given = self._mapping(node, "override", ("timeout", "backend", "repeat", "env", "declare"))
        texts = {key: self._text(value, key) for key, value in given.items() if key not in ("env", "declare")}
        variables = self._texts(given["env"], "env, as in [NAME=VALUE],") if "env" in given else ()
        declared = self._texts(given["declare"], "declare") if "declare" in given else ()
        with self._at(node):
            if not re.fullmatch(r"[1-9][0-9]{0,5}", texts.get("repeat", "1")):
                raise InputError(f"repeat: {texts['repeat'][:80]}: expected a whole number from 1")
            for text in variables:
                if not re.fullmatch(r"\w+=[^\0]*", text):
                    raise InputError(f"env: {text[:80]}: expected NAME=VALUE")
            return Override(
                parse_duration(texts["timeout"]) if "timeout" in texts else None,
                texts.get("backend"),
                int(texts["repeat"]) if "repeat" in texts else None,
                tuple(text.partition("=")[::2] for text in variables) or None,
                parse_declarations(declared) or None,
            )

    def _where(self, when: dict[str, Node]) -> Where:
        chips = simulator = None
        names = self._texts(when["target"], "target") if "target" in when else ()
        if node := when.get("target"):
            with self._at(node):
                chips = frozenset(chip.name for name in names for chip in self._chips.select(name))
        if node := when.get("simulator"):
            with self._at(node):
                if (simulator := SWITCHES.get(self._text(node, "simulator").lower())) is None:
                    raise InputError("simulator is true, or false for hardware")
        libraries = self._mapping(when["version"], 'version, as in {torch: "<2.12"},') if "version" in when else {}
        suites, backends = (self._texts(when[key], key) if key in when else () for key in ("suite", "backend"))
        versions = tuple((name, self._versions(name, node)) for name, node in libraries.items())
        return Where(chips, names, simulator, suites, backends, versions)

    def _versions(self, name: str, node: Node) -> SpecifierSet:
        text = self._text(node, name)
        with self._at(node):
            try:
                return SpecifierSet(f"=={text.removesuffix('.*')}.*" if text[0].isdigit() else text)
            except InvalidSpecifier:
                raise InputError(f'{name}: {text[:80]} names no versions; write 2.11, or ">=2.11,<2.13"') from None

    def _which(self, when: dict[str, Node]) -> Which:
        ids = self._texts(when["id"], "id") if "id" in when else ()
        keys = [key for key in when if key not in _CONDITIONS]
        if not (keys or "op" in when):
            return Which(ids)
        from kernelproof.ops import find_operation  # Brings NumPy, which a gtest or pytest run should not wait for.

        with self._at(when.get("op") or when[keys[0]]):
            ops = tuple(find_operation(name).name for name in self._texts(when["op"], "op")) if "op" in when else ()
        fields = {}
        for key in keys:
            with self._at(when[key]):
                fields[key] = tuple(_choice(key, text.lower(), ops) for text in self._texts(when[key], key))
        return Which(ids, ops, fields)


def _canonical(operations: "Sequence[Op]", key: str, text: str) -> str:
    """One key may take other values in another operation."""
    for operation in operations[:0:-1]:
        with contextlib.suppress(InputError):
            return operation.canonical(key, text)
    return operations[0].canonical(key, text)


def _choice(key: str, text: str, ops: Sequence[str]) -> Choice:
    from kernelproof.ops import all_operations
    from kernelproof.ops.key_values import parse_count

    operations = [operation for operation in all_operations() if not ops or operation.name in ops]
    if not (having := [operation for operation in operations if key in operation.schema.keys]):
        raise unknown(
            "condition", key, dict.fromkeys([*_CONDITIONS, *(key for each in operations for key in each.schema.keys)])
        )
    if text[0] not in "<>=!%":
        return _canonical(having, key, text)
    comparisons = []
    for part in text.replace(" ", "").split(","):
        try:
            if not (match := _COMPARISON.fullmatch(part)):
                raise ValueError
            float(_canonical(having, key, "1"))  # Only a key that takes numbers can be compared.
            number = parse_count(match[3]) if "^" in match[3] else float(match[3])
            if not math.isfinite(number):
                raise ValueError
        except ValueError:
            raise InputError(
                f'{key}: {text[:80]} cannot be compared; for a number write "<16", ">=16,<32" or "%8!=0"'
            ) from None
        comparisons.append(Comparison(match[2], number, int(match[1] or 0)))
    return tuple(comparisons)
