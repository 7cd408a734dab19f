"""Read JUnit XML, as pytest and CTest write it, and GoogleTest's XML."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from msgspec.structs import replace

from kernelproof.config.text import MOST_BYTES
from kernelproof.errors import InputError
from kernelproof.results import phrases
from kernelproof.results.ctest_log import whole_outputs
from kernelproof.results.gtest_logs import read_gtest_log
from kernelproof.results.outcome import Incident, Outcome, Result

_WAY_OUT = "give the XML of pytest --junitxml, ctest --output-junit or --gtest_output=xml"
_TEST_MODULE = re.compile(r"test_.*|.*_test|tests?")
_PHASE = re.compile(r'failed on (setup|teardown) with "(.*?)"?\Z', re.DOTALL)
_CTEST_CRASH = re.compile(r"SEGFAULT|ILLEGAL|NUMERICAL|INTERRUPT|OTHER_FAULT|SIG[A-Z]+|.*(aborted|killed)|Bus error")
# How GoogleTest, unittest, pytest and Catch2 say how many tests they ran.
_TESTS_RUN = re.compile(
    r"^\[=+\] (?:Running )?(\d{1,9}) tests? from |^Ran (\d{1,9}) tests? in |^[= ]*(\d{1,9}) passed\b"
    r"|^[= ]*[Nn]o tests ran\b",
    re.MULTILINE,
)
# The summary of a pytest or unittest run in which every test was skipped.
_ALL_SKIPPED = re.compile(
    r"^[= ]*\d{1,9} skipped(?:, \d{1,9} (?:deselected|warnings?))* in \d"
    r"|^Ran (\d{1,9}) tests? in \S+\s+OK \(skipped=\1\)",
    re.MULTILINE,
)
# What GoogleTest and pytest print while they run, and the summaries with which they end.
_RUNNING_OR_ENDED = re.compile(
    r"\[={10}\] |\[ RUN      \] |= test session starts ="
    r"|(?P<ended>^\[  PASSED  \] \d{1,9} tests?\.|^[= ]*\d{1,9} (?:passed|skipped)\b.{0,200} in \d)",
    re.MULTILINE,
)
_COLOUR = re.compile(r"(?:\[NON-XML-CHAR-0x1B\]|\x1b)\[[\d;]*m")  # As CTest's XML and its log have it.
_CUT_BY_CTEST = "was removed since it exceeds the threshold"
_CUT_TOO_EARLY = (
    "CTest cut its output before it showed how its tests ended; give --output-junit a plain file name and read it in "
    "the build folder, or raise --test-output-size-passed"
)
_EPOCH = re.compile(r"1970-01-01|1969-12-31")  # In local time.


def read_xml(path: Path, suite: str) -> tuple[list[Result], list[Incident]]:
    root = _parse(path)
    logged_outputs = functools.cache(lambda: whole_outputs(path))
    results: list[Result] = []
    incidents: list[Incident] = []
    for group in root.iter("testsuite"):
        by_pytest = "pytest" in (root.get("name", "").partition(" ")[0], group.get("name"))
        first, errors = len(results), len(incidents)
        for case in group.iterfind("testcase"):
            if not case.get("name") or (case.get("classname"), case.get("name")) == ("pytest", "internal"):
                incidents.append(_outside_tests(case, group, suite))
                continue
            if "result" in case.attrib or ("status" in case.attrib and root.get("name") == "AllTests"):
                result = _gtest(case, group, suite)
            elif root.get("name") == "AllTests" and "time" not in case.attrib and not len(case):
                test = f"{group.get('name')}.{case.get('name')}"
                result = Result(suite, test, Outcome.NOT_RUN, "it is only listed, as by --gtest_list_tests")
            elif case.get("status") in ("run", "fail", "notrun", "disabled"):
                result = _ctest(case, suite, logged_outputs)
            else:
                result = _junit(case, suite, by_pytest=by_pytest)
            # pytest gives a test that fails in its body and in its tear-down two entries.
            if result.reason.startswith("its tear-down") and (earlier := _last_failure(results, result.id)):
                results[earlier] = replace(results[earlier], detail=f"{results[earlier].detail}\n{result.detail}")
            else:
                results.append(result)
        explained = len(incidents) > errors or any(not each.is_good(()) for each in results[first:])
        told = [f'{key}="{group.get(key)}"' for key in ("failures", "errors") if group.get(key, "0") not in ("0", "")]
        if told and not explained and group.find("testsuite") is None:
            incidents.append(Incident(suite, f"{group.get('name', path.name)} has {told[0]}, but no test shows one"))
    return phrases.numbered(results), incidents


def _last_failure(results: list[Result], test: str) -> int:
    """Its index from the end, or 0. Under xdist, other workers' tests come between."""
    recent = range(-1, -min(len(results), 256) - 1, -1)
    return next((at for at in recent if results[at].id == test and not results[at].is_good(())), 0)


def _parse(path: Path) -> Element:
    builder, parser = TreeBuilder(), expat.ParserCreate()

    def refuse(name: str, *_: object) -> None:
        raise InputError(f"{path}:{parser.CurrentLineNumber} has a DTD ({name}), which no test report has; {_WAY_OUT}")

    parser.buffer_text = True
    parser.StartDoctypeDeclHandler = refuse  # Entities can be declared nowhere else.
    # In any letter case, since a test whose <Failure> went unseen would read as passed.
    parser.StartElementHandler = lambda tag, attributes: builder.start(tag.lower(), attributes)
    parser.EndElementHandler = lambda tag: builder.end(tag.lower())
    parser.CharacterDataHandler = builder.data
    try:
        with path.open("rb") as file:
            content = b"" if (too_large := path.stat().st_size > MOST_BYTES) else file.read(MOST_BYTES + 1)
        if too_large or len(content) > MOST_BYTES:
            raise InputError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB; run the suite in shards")
        parser.Parse(content, True)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; {_WAY_OUT}") from error
    except InputError:
        raise
    except (expat.ExpatError, LookupError, ValueError) as error:  # The last two are of its declared encoding.
        raise InputError(f"{path} is cut short, or is not XML ({error}); {_WAY_OUT}, from a run that ended") from error
    if (root := builder.close()).tag not in ("testsuites", "testsuite"):
        raise InputError(f"{path} is no test report: it starts with <{root.tag[:80]}>; {_WAY_OUT}")
    if root.tag == "testsuites" and root.find("testcase") is not None:  # As Node.js writes it.
        root.tag = "testsuite"
    return root


def _outside_tests(case: Element, group: Element, suite: str) -> Incident:
    if not (faults := _faults(case)):
        return Incident(suite, "the run was interrupted in a test")
    name = group.get("name", "")
    whose = "the global set-up or tear-down" if name == "NonTestSuiteFailure" else f"the set-up or tear-down of {name}"
    return Incident(
        suite, "pytest had an internal error" if case.get("name") else f"{whose} failed", _detail(case, faults)
    )


def _gtest(case: Element, group: Element, suite: str) -> Result:
    test = f"{case.get('classname') or group.get('name')}.{case.get('name')}"
    if faults := _faults(case):
        outcome, reason = phrases.gtest_failure([each.get("message", "").partition("\n")[2] for each in faults])
        return Result(suite, test, outcome, reason, _detail(case, faults), _seconds(case))
    if case.get("status") == "notrun":
        if re.search(r"(^|[./])DISABLED_", test):
            return Result(suite, test, Outcome.SKIPPED, "disabled")
        return Result(suite, test, Outcome.NOT_RUN, "GoogleTest did not run it")
    if (skip := case.find("skipped")) is not None or case.get("result") == "skipped":
        reason = "" if skip is None else phrases.one_line(skip.get("message", "").partition("\n")[2])
        # A failed or skipped SetUpTestSuite leaves no other trace before GoogleTest 1.14.
        if not reason and _never_started(case):
            return Result(suite, test, Outcome.NOT_RUN, "it never started: the set-up of its suite failed or skipped")
        return Result(suite, test, Outcome.SKIPPED, reason, "", _seconds(case))
    if _never_started(case):
        return Result(suite, test, Outcome.NOT_RUN, "it never started, as after a skip in the global set-up")
    if "status" in case.attrib and (reason := phrases.hidden_skip(case.findtext("system-out", ""))):
        return Result(suite, test, Outcome.SKIPPED, reason)
    return Result(suite, test, Outcome.PASSED, "", "", _seconds(case))


def _never_started(case: Element) -> bool:
    return bool(_EPOCH.match(case.get("timestamp", "")))


def _ctest(case: Element, suite: str, logged_outputs: Callable[[], Mapping[str, str]]) -> Result:
    test, status, output = case.get("name", ""), case.get("status"), case.findtext("system-out", "")
    message = next((each.get("message", "") for each in case if each.tag in ("failure", "error", "skipped")), "")
    if status == "fail" or _faults(case):
        outcome = Outcome.CRASHED if _CTEST_CRASH.match(message) else Outcome.FAILED
        outcome = Outcome.TIMEOUT if message == "Timeout" or phrases.ALARM in output else outcome
        return Result(suite, test, outcome, phrases.one_line(message), phrases.shorten(output), _seconds(case))
    if status == "disabled":
        return Result(suite, test, Outcome.SKIPPED, "disabled")
    if status == "notrun" or case.find("skipped") is not None:
        # CTest also calls a test skipped whose program is missing, or whose fixture failed.
        outcome = Outcome.SKIPPED if message.startswith("SKIP_") or status == "run" else Outcome.NOT_RUN
        return Result(suite, test, outcome, phrases.one_line(message), phrases.shorten(output))
    if _CUT_BY_CTEST in output:
        output = logged_outputs().get(test, output)
    if unchecked := _unchecked_by_output(output):
        return Result(suite, test, *unchecked, phrases.shorten(output), _seconds(case))
    # One entry may be a whole program, of which only some tests were skipped.
    if output.count("[ RUN      ]") <= 1 and (reason := phrases.hidden_skip(output)):
        return Result(suite, test, Outcome.SKIPPED, reason)
    return Result(suite, test, Outcome.PASSED, "", "", _seconds(case))


def _unchecked_by_output(output: str) -> tuple[Outcome, str] | None:
    """The outcome and reason of a CTest entry that exited with 0, if its output shows that it checked nothing."""
    plain = _COLOUR.sub("", output)
    others, skipped_runs = _ALL_SKIPPED.subn("", plain)
    counts = [int(found[found.lastindex]) if found.lastindex else 0 for found in _TESTS_RUN.finditer(others)]
    if counts and not any(counts):
        return Outcome.NOT_RUN, "its output says that 0 tests ran"
    if _CUT_BY_CTEST in plain and (_lacks_its_summary(plain) or not (counts or skipped_runs)):
        return Outcome.NOT_RUN, _CUT_TOO_EARLY
    if skipped_runs and not counts:
        return Outcome.SKIPPED, "all its tests were skipped"
    if not (log := read_gtest_log(plain, "")):
        return None
    results, incidents = log
    # A printer of the program's own may leave verdicts out, so the summary must be missing too.
    if results and results[-1].outcome is Outcome.CRASHED and "[  PASSED  ]" not in plain:
        return Outcome.CRASHED, f"its program ended in the middle of {results[-1].id}"
    if incidents and not results:
        return Outcome.NOT_RUN, incidents[0].reason
    if results and all(each.outcome is Outcome.SKIPPED for each in results):
        return Outcome.SKIPPED, results[0].reason or "all its tests were skipped"
    return None


def _lacks_its_summary(output: str) -> bool:
    """Whether GoogleTest or pytest is seen to run, and is not seen to end."""
    signs = list(_RUNNING_OR_ENDED.finditer(output))
    return bool(signs) and not signs[-1]["ended"]


def _junit(case: Element, suite: str, *, by_pytest: bool) -> Result:
    test = _test_id(case, by_pytest=by_pytest)
    if faults := _faults(case):
        message, phase = faults[0].get("message") or faults[0].text or "", "call"
        if found := _PHASE.match(message):
            phase, message = found.groups()
        elif message == "collection failure":
            phase, message = "collection", phrases.pytest_headline(faults[0].text or "")
        return Result(suite, test, *phrases.pytest_failure(message, phase), _detail(case, faults), _seconds(case))
    if (skip := case.find("skipped")) is not None:
        outcome = Outcome.XFAILED if skip.get("type") == "pytest.xfail" else Outcome.SKIPPED
        return Result(suite, test, outcome, phrases.one_line(skip.get("message", "")), "", _seconds(case))
    if retries := [each for each in case if each.tag in ("flakyfailure", "flakyerror")]:
        return Result(suite, test, Outcome.FLAKY, "it passed on a retry", _detail(case, retries), _seconds(case))
    return Result(suite, test, Outcome.PASSED, "", "", _seconds(case))


def _test_id(case: Element, *, by_pytest: bool) -> str:
    """pytest writes the path and the classes with dots alike, so only names tell where the path ends."""
    owner, name = case.get("classname", ""), case.get("name", "")
    if not owner:
        uncollected = any(each.get("message", "").startswith("collection ") for each in case)
        return f"{name.replace('.', '/')}.py" if uncollected else name
    parts, file = owner.split("."), case.get("file", "")
    module = file.removesuffix(".py").replace("/", ".")
    if file.endswith(".py") and f"{owner}.".startswith(f"{module}."):
        return "::".join([file, *parts[module.count(".") + 1 :], name])
    end = max((at for at, part in enumerate(parts, 1) if not part[:1].isupper()), default=1)
    if not by_pytest and not _TEST_MODULE.fullmatch(parts[end - 1]):
        return name if name == owner else f"{owner}.{name}"
    return "::".join([f"{'/'.join(parts[:end])}.py", *parts[end:], name])


def _faults(case: Element) -> list[Element]:
    return [each for each in case if each.tag in ("failure", "error")]


def _detail(case: Element, faults: list[Element]) -> str:
    texts = [each.text or each.get("message", "") for each in faults]
    texts += [each.text or "" for each in case if each.tag in ("system-out", "system-err")]
    return phrases.shorten("\n".join(filter(None, texts)))


def _seconds(case: Element) -> float | None:
    try:
        seconds = float(case.get("time", ""))
    except ValueError:
        return None
    return seconds if math.isfinite(seconds) else None
