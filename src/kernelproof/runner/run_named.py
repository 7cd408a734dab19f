"""Run what a command line names. The workers for its cases load their backend while those are listed."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from kernelproof.errors import ExitCode
from kernelproof.runner.run_suites import Request, run_suites
from kernelproof.runner.sharing import Sharing, worker_environments
from kernelproof.runner.standby import Choice, Standbys
from kernelproof.runner.suites import Suites, make_drivers
from kernelproof.targets.host import usable_cpus

_CASES_PER_WORKER = 300  # One worker checks this many in the time that another takes to start.
_MOST_WORKERS = 8  # Further ones would mostly wait for their turn on the GPU.


def run_named(suites: Suites, request: Request, *, chooses_workers: bool) -> ExitCode:
    """Run the suites. With `chooses_workers`, a library's large suite gets several workers on its one GPU."""
    if not suites.inputs or suites.python_of_cases:
        return run_suites(make_drivers(suites, request.setting), request)
    from kernelproof.runner.drivers.cases import CasesDriver

    with closing(_start_standbys(suites, request)) as standbys:
        first, *others = make_drivers(suites, request.setting)
        assert isinstance(first, CasesDriver)
        standbys.keep(len(first.cases))
        first.standbys = standbys
        workers = 1
        if chooses_workers and _may_share_a_gpu(suites, request):
            workers = len(first.cases) // _CASES_PER_WORKER
        if workers > 1:
            description = standbys.first.description(first.name, request.limits.startup_s)
            workers = min(workers, most_workers_on_a_gpu(request.sharing, description))
        if workers <= 1:
            return run_suites([first, *others], request)
    # The first standby has the threads and variables of a lone worker, so all of them start anew.
    request = replace(request, sharing=replace(request.sharing, workers=workers, pin=False))
    # Each of these workers has a second CPU and memory to spare, on which its successor can start.
    with closing(_start_standbys(suites, request, refills=True)) as first.standbys:
        return run_suites([first, *others], request)


def most_workers_on_a_gpu(sharing: Sharing, description: Mapping[str, Any]) -> int:
    """Return how many workers the GPU's memory and the host's CPUs allow, given a worker's `description` of the GPU."""
    return min(int(description["most_workers"]), usable_cpus() // (2 * sharing.runners), _MOST_WORKERS)


def _start_standbys(suites: Suites, request: Request, *, refills: bool = False) -> Standbys:
    choice = Choice(next(iter(suites.backends), None), suites.device, suites.arrays)
    return Standbys(choice, worker_environments(request.sharing, request.setting.for_workers()), refills=refills)


def _may_share_a_gpu(suites: Suites, request: Request) -> bool:
    """Whether several workers may use one GPU although the user has not asked for that.

    A user's own code may not expect it, timings would suffer from it, and a few selected tests do not need it.
    """
    has_users_code = suites.has_programs or any(".py:" in name for name in suites.backends)
    is_narrowed = request.keyword or request.rerun_failed
    return not (has_users_code or is_narrowed or suites.options["time"] or request.sharing.lock_folder)
