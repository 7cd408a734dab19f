"""Choose what an earlier run left open."""

from kernelproof.results.journal import Plan, Run


def select_failed(listed: Plan, earlier: Run) -> tuple[Plan, list[str]]:
    """The tests to run again, and the earlier failures that are not among those listed now."""
    good = {(result.suite, result.id) for result in earlier.results if result.is_good(earlier.header.allowed)}
    # No test has the blame for an error outside tests, so only the whole suite can show that it is gone.
    troubled = {incident.suite for incident in earlier.incidents}
    chosen: Plan = {name: [] for name in listed}
    gone = []
    for name, planned in earlier.plan.items():
        bad = {test for test in planned if name in troubled or (name, test) not in good}
        absent = bad - set(listed.get(name, ()))
        # A pytest file or folder that could not be collected stood for the tests in it.
        within = tuple(prefix for test in absent for prefix in ([""] if test == "." else [f"{test}::", f"{test}/"]))
        tests = [test for test in listed.get(name, ()) if test in bad or test.startswith(within)]
        if name in listed:
            chosen[name] = tests
        holders = {test.partition("::")[0] for test in tests}
        gone += [f"{name}: {test}" for test in planned if test in absent and test not in holders]
    return chosen, gone
