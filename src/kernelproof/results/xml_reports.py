"""Read JUnit XML, as pytest and CTest write it, and GoogleTest's XML."""

import functools
import math
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from msgspec.structs import replace

from kernelproof.config.text import MOST_BYTES
from kernelproof.errors import InputError
from kernelproof.results import ctest_output, phrases
from kernelproof.results.gtest_events import DISABLED
from kernelproof.results.outcome import Incident, Outcome, Result

_WAY_OUT = "give the XML of pytest --junitxml, ctest --output-junit or --gtest_output=xml"
_TEST_MODULE = re.compile(r"test_.*|.*_test|tests?")
_PHASE = re.compile(r'failed on (setup|teardown) with "(.*?)"?\Z', re.DOTALL)
_CTEST_CRASH = re.compile(r"SEGFAULT|ILLEGAL|NUMERICAL|INTERRUPT|OTHER_FAULT|SIG[A-Z]+|.*(aborted|killed)|Bus error")
_EPOCH = re.compile(r"1970-01-01|1969-12-31")  # In local time.


def read_xml(path: Path, suite: str) -> tuple[list[Result], list[Incident]]:
    """Return the tests of an XML report, and its errors outside tests."""
    root = _parse(path)
    logged_outputs = functools.cache(lambda: ctest_output.whole_outputs(path))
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
                result = phrases.with_gtest_command(_gtest(case, group, suite))
            elif root.get("name") == "AllTests" and "time" not in case.attrib and not len(case):
                test = f"{group.get('name')}.{case.get('name')}"
                result = Result(suite, test, Outcome.NOT_RUN, "it is only listed, as by --gtest_list_tests")
            elif case.get("status") in ("run", "fail", "notrun", "disabled"):
                result = _ctest(case, suite, logged_outputs)
            else:
                result = _junit(case, suite, by_pytest=by_pytest)
                if by_pytest:
                    result = phrases.with_pytest_command(result)
            # pytest gives a test that fails in its body and in its tear-down two entries.
            if result.reason.startswith("its tear-down") and (earlier := _last_failure(results, result.id)):
                results[earlier] = replace(results[earlier], detail=f"{results[earlier].detail}\n{result.detail}")
            else:
                results.append(result)
        explained = len(incidents) > errors or any(not result.is_good(()) for result in results[first:])
        told = [f'{key}="{group.get(key)}"' for key in ("failures", "errors") if group.get(key, "0") not in ("0", "")]
        if told and not explained and group.find("testsuite") is None:
            incidents.append(Incident(suite, f"{group.get('name', path.name)} has {told[0]}, but no test shows one"))
    return phrases.numbered(results), incidents


def _last_failure(results: list[Result], test: str) -> int:
    """Return the negative index of the test's latest failure, or 0. Under xdist, other tests come between."""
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
        raise InputError(f"{path} is not a test report: it starts with <{root.tag[:80]}>; {_WAY_OUT}")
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
        outcome, reason = phrases.gtest_failure([fault.get("message", "").partition("\n")[2] for fault in faults])
        return Result(suite, test, outcome, reason, _detail(case, faults), _seconds(case))
    if case.get("status") == "notrun":
        if DISABLED.search(test):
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
    message = next((child.get("message", "") for child in case if child.tag in ("failure", "error", "skipped")), "")
    if status == "disabled":
        return Result(suite, test, Outcome.SKIPPED, "disabled")
    if ctest_output.CUT_BY_CTEST in output:
        output = logged_outputs().get(test, output)
    seconds = _seconds(case)
    if status == "fail" or _faults(case):
        outcome = Outcome.CRASHED if _CTEST_CRASH.match(message) else Outcome.FAILED
        if message == "Timeout" or phrases.ALARM in output:
            outcome = Outcome.TIMEOUT
        reason = ctest_output.explained(phrases.one_line(message), output) or "it failed, and printed nothing"
    elif status == "notrun" or case.find("skipped") is not None:
        # CTest also calls a test skipped whose program is missing, or whose fixture failed.
        outcome = Outcome.SKIPPED if message.startswith("SKIP_") or status == "run" else Outcome.NOT_RUN
        reason, seconds = phrases.one_line(message), None
    elif unchecked := ctest_output.unchecked(output):
        outcome, reason = unchecked
    else:
        return Result(suite, test, Outcome.PASSED, "", "", seconds)
    command = ["ctest", *ctest_output.ctest_words(test), "--output-on-failure"]
    rerun = "" if outcome is Outcome.SKIPPED else shlex.join(command)
    return Result(suite, test, outcome, reason, phrases.shorten(output), seconds, rerun=rerun)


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
    if retries := [child for child in case if child.tag in ("flakyfailure", "flakyerror")]:
        return Result(suite, test, Outcome.FLAKY, "it passed on a retry", _detail(case, retries), _seconds(case))
    return Result(suite, test, Outcome.PASSED, "", "", _seconds(case))


def _test_id(case: Element, *, by_pytest: bool) -> str:
    """Rebuild a test's id. pytest writes a path and its classes with dots alike, so only names tell them apart."""
    owner, name = case.get("classname", ""), case.get("name", "")
    if not owner:
        uncollected = any(child.get("message", "").startswith("collection ") for child in case)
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
    return [child for child in case if child.tag in ("failure", "error")]


def _detail(case: Element, faults: list[Element]) -> str:
    texts = [fault.text or fault.get("message", "") for fault in faults]
    texts += [child.text or "" for child in case if child.tag in ("system-out", "system-err")]
    return phrases.shorten("\n".join(filter(None, texts)))


def _seconds(case: Element) -> float | None:
    try:
        seconds = float(case.get("time", ""))
    except ValueError:
        return None
    return seconds if math.isfinite(seconds) else None
