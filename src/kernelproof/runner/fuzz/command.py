"""Set up a search and its workers for each backend, and take them through searching and shrinking."""

import contextlib
import dataclasses
import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kernelproof.backends import search_hints
from kernelproof.errors import ExitCode, InputError, SetupError, note
from kernelproof.ops import REGISTRY
from kernelproof.plan.search.budget import Machine
from kernelproof.plan.search.search import Search
from kernelproof.plan.search.space import spaces_of
from kernelproof.processes import Interrupted, no_strays, on_signal
from kernelproof.results.journal import Journal, refuse_if_occupied
from kernelproof.runner.drivers.cases import CasesDriver
from kernelproof.runner.fuzz.hunt import Extent
from kernelproof.runner.fuzz.named import Named
from kernelproof.runner.fuzz.session import Session, cases_driver_of, is_own_kernel
from kernelproof.runner.listed import Listed, list_suite
from kernelproof.runner.run_named import most_workers_on_a_gpu
from kernelproof.runner.run_suites import Request, check_csv_path
from kernelproof.runner.sharing import worker_environments
from kernelproof.runner.slots import Slot, disk_errors
from kernelproof.runner.suites import require_kernel
from kernelproof.targets.host import usable_cpus


def fuzz(
    names: Sequence[str],
    drivers: Sequence[CasesDriver],
    extent: Extent,
    request: Request,
    *,
    chooses_workers: bool,
    scripts: Path | None = None,
) -> ExitCode:
    """Search the named operations or defined problems. The backends share the time, and each gets the count.

    The scripts go into the run folder, unless `scripts` names another.
    """
    _require_operations(names, drivers)
    named = [_named(names, driver) for driver in drivers]
    refuse_if_occupied(request.out)
    check_csv_path(request)
    _ = request.setting.rulebook  # A mistake in the rules shows before any worker starts.
    with contextlib.ExitStack() as stack:
        with disk_errors():
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kp-", ignore_cleanup_errors=True)))
        stack.enter_context(no_strays())
        suites = _opened(drivers, _slots(request, scratch)[0], request)
        searches = [_search(*pair, extent, request) for pair in zip(named, suites, strict=True)]
        out = request.out or _new_folder()
        journal = stack.enter_context(contextlib.closing(Journal(out)))
        refuse_if_occupied(out)  # Another search may have written its run there while the workers started.
        session = Session(suites, request, journal, out, stack.enter_context(on_signal(at_once=False)))
        stack.callback(session.report.status.close)
        if not request.is_a_step:
            request.setting.report_lapsed_rules()
        share = dataclasses.replace(extent, seconds=extent.seconds / len(suites))
        try:
            for suite, search, its_named in zip(suites, searches, named, strict=True):
                slots = _slots(_with_chosen_workers(request, suite) if chooses_workers else request, scratch)
                session.hunt(suite, search, slots, share)
                session.require_checks(suite, its_named, were_given=bool(names))
                if request.triage_runs:
                    session.shrink(suite, its_named, slots, scripts or out, request.triage_budget_s / len(suites))
        except Interrupted:
            note("interrupted")
        except SetupError as error:
            if not session.has_results:
                raise
            session.add_early_end(suite, error)  # What it has found so far is still reported.
        finally:
            session.save()
        return session.finish()


def _require_operations(names: Sequence[str], drivers: Sequence[CasesDriver]) -> None:
    backends = [driver.choice.backend for driver in drivers]
    for name in names:
        require_kernel(name, backends)
    if not names and (own := next((each.choice.backend for each in drivers if is_own_kernel(each)), None)):
        raise InputError(f"say which operation {own} is, as in: kernelproof fuzz matmul:dtype=f32 --backend {own}")


def _named(names: Sequence[str], driver: CasesDriver) -> list[Named]:
    narrowed, is_own = search_hints(driver.choice.backend or ""), is_own_kernel(driver)
    return [
        Named(name, spaces_of([name], for_own_kernel=is_own, narrowed=narrowed))
        for name in dict.fromkeys(names or narrowed or REGISTRY)
    ]


def _opened(drivers: Sequence[CasesDriver], slot: Slot, request: Request) -> list[Listed]:
    with on_signal(at_once=True):
        try:
            suites = [list_suite(driver, slot, request.limits) for driver in drivers]
        except Interrupted:
            raise SetupError("interrupted before any problem had been checked") from None
    for suite in suites:
        note(suite.listing.remark)
    return suites


def _search(named: Sequence[Named], suite: Listed, extent: Extent, request: Request) -> Search:
    driver = cases_driver_of(suite)
    machine = Machine(driver.choice.device != "cpu", driver.description["memory_bytes"], extent.most_bytes)
    for each in named:
        if each.fixed:  # Keys that leave no problem are refused now, and not in the midst of the search.
            Search(each.spaces, machine, request.seed).next_problem()
    return Search([space for each in named for space in each.spaces], machine, request.seed)


def _slots(request: Request, scratch: Path) -> list[Slot]:
    return [Slot(each, scratch) for each in worker_environments(request.sharing, request.setting.for_workers())]


def _with_chosen_workers(request: Request, suite: Listed) -> Request:
    """A worker for each CPU, or as many as one GPU is good for. A user's own kernel has its GPU to itself."""
    driver, sharing = cases_driver_of(suite), request.sharing
    if driver.choice.device == "cpu":
        workers = usable_cpus() // sharing.runners
    elif is_own_kernel(driver) or sharing.lock_folder:
        workers = 1
    else:
        workers = most_workers_on_a_gpu(sharing, driver.description)
    return dataclasses.replace(request, sharing=dataclasses.replace(sharing, workers=max(workers, 1), pin=False))


def _new_folder() -> Path:
    """Make the first `fuzz-N` that is free. Two searches that start together cannot both make the same one."""
    for number in itertools.count(1):
        folder = Path(f"fuzz-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        except OSError as error:
            raise SetupError(f"the run folder {folder} cannot be made: {error.strerror}; give --out") from error
        break
    return folder
