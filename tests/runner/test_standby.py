"""Workers that load their backend before they have a batch."""

import errno
import os
import subprocess
from contextlib import ExitStack, closing

import psutil
import pytest

from kernelproof.runner.driver import Launch
from kernelproof.runner.standby import Choice, Standbys


@pytest.fixture
def launches(tmp_path):
    return [Launch({**os.environ, "KERNELPROOF_WORKER": number}, tmp_path) for number in "01"]


def standbys_for(launches, **options):
    return closing(Standbys(Choice("numpy"), [launch.environment for launch in launches], **options))


def test_a_slot_gets_its_own_standby_and_only_once(launches):
    with standbys_for(launches) as standbys, closing(standbys.claim(launches[1])) as worker:
        assert worker is not standbys.first
        assert worker.description("numpy", 60)["opened"][0] == "numpy"
        assert standbys.claim(launches[1]) is None


def test_refilled_standbys_serve_a_slot_again_and_again_and_leave_no_process_behind(launches):
    others = set(psutil.Process().children())
    with ExitStack() as stack:
        standbys = stack.enter_context(standbys_for(launches, refills=True))
        workers = [stack.enter_context(closing(standbys.claim(launches[1]))) for _ in range(3)]
        assert len(set(workers)) == 3
        assert workers[-1].description("numpy", 60)["opened"][0] == "numpy"
        processes = set(psutil.Process().children()) - others
        assert sorted(process.environ()["KERNELPROOF_WORKER"] for process in processes) == list("01111")
    assert not any(process.is_running() for process in processes)


def test_a_reserve_that_has_died_is_replaced(launches):
    with standbys_for(launches[:1], refills=True) as standbys:
        standbys.first.child.close()
        assert standbys.claim(launches[0]) is None
        with closing(standbys.claim(launches[0])) as worker:
            assert worker.description("numpy", 60)["opened"][0] == "numpy"


def test_a_worker_is_handed_over_although_its_successor_cannot_start(launches, monkeypatch):
    def refuse(*arguments, **keywords):
        raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")

    with standbys_for(launches[:1], refills=True) as standbys:
        monkeypatch.setattr(subprocess, "Popen", refuse)
        with closing(standbys.claim(launches[0])) as worker:
            assert worker is standbys.first
