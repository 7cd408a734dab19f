"""Start `kernelproof` and its workers by forking a server that has imported them, which saves most of their time.

In `environment()`, the process that a test or a supervisor starts sends its arguments, environment and open files to
the server (`warm_start_hook/sitecustomize.py`). It passes signals on to the fork, and ends as the fork does. The fork
is a real process, but it is the server's child and shares the server's hash seed. A test of start-up, of the tree of
processes, or of what two processes must agree on takes the fixture `cold_starts`.
"""

import atexit
import contextlib
import faulthandler
import functools
import gc
import importlib
import io
import marshal
import os
import pkgutil
import re
import select
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

SERVER = "KERNELPROOF_TEST_SERVER"  # Set it to nothing, and every process starts cold.
SERVER_ENVIRONMENT = {}  # conftest.py fills it, before any test can change a variable.
HOOK = Path(__file__).with_name("warm_start_hook")
ENTRY_POINTS = {
    "kernelproof": "kernelproof.cli",
    "kernelproof.jobs.step_process": "kernelproof.jobs.step_process",
    "kernelproof.runner.workers.build_worker": "kernelproof.runner.workers.build_worker",
    "kernelproof.runner.workers.cases_worker": "kernelproof.runner.workers.cases_worker",
    "kernelproof.runner.workers.shrink_worker": "kernelproof.runner.workers.shrink_worker",
}
READ_AT_START = re.compile(r"LD_|DYLD_|LANG|LC_|TZ$|PYTHON(?!PATH)")


def environment(*, with_torch=False, **variables):
    """Return our environment with these variables, and with those under which processes start warm."""
    given = os.environ | variables
    if given.get(SERVER) == "":
        return given
    path = os.pathsep.join(filter(None, [given.get("PYTHONPATH"), str(HOOK)]))
    return given | {SERVER: start_server(with_torch), "PYTHONPATH": path}


@functools.cache
def start_server(with_torch):
    cleanup = contextlib.ExitStack()
    atexit.register(cleanup.close)
    address = f"{cleanup.enter_context(tempfile.TemporaryDirectory())}/server"
    command = [sys.executable, "-P", __file__, address, *(["torch"] if with_torch else [])]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = cleanup.enter_context(subprocess.Popen(command, env=SERVER_ENVIRONMENT, **pipes))
    assert server.stdout.readline() == b"ready\n"
    return address


def import_everything(*, with_torch):
    import kernelproof

    absent = ["triton", "pytest"] if with_torch else ["torch", "triton", "pytest"]
    sys.modules.update(dict.fromkeys(absent))
    names = [module.name for module in pkgutil.walk_packages(kernelproof.__path__, "kernelproof.")]
    for name in [*names, "numpy.random", "typer._adapters"]:
        if not name.endswith(("__main__", "pytest_worker")):
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
    for name in absent:
        del sys.modules[name]


def read_at_start(environment):
    return {name: value for name, value in environment.items() if READ_AT_START.match(name)}


def would_start_differently(request):
    """Say whether a cold start would load anything else than the server has."""
    other_folders = [folder for folder in request["path"] if folder not in (*sys.path, str(HOOK))]
    return (
        request["module"] not in ENTRY_POINTS
        or request["executable"] != sys.executable
        or read_at_start(request["environment"]) != read_at_start(os.environ)
        or any(module.name in sys.modules for module in pkgutil.iter_modules(other_folders))
    )


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    request_queue_size = max_children = 128


class Handler(socketserver.StreamRequestHandler):
    """Runs one process, and answers with its id and then with its exit code."""

    def handle(self):
        descriptors = socket.recv_fds(self.connection, 1, 64)[1]
        request = marshal.load(self.rfile)
        if would_start_differently(request):
            return
        if (pid := os.fork()) == 0:
            become(request, descriptors)
            os._exit(run(ENTRY_POINTS[request["module"]]))
        for descriptor in descriptors:
            os.close(descriptor)
        threading.Thread(target=self.kill_if_abandoned, args=[psutil.Process(pid)], daemon=True).start()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(b"%d\n" % pid)
            self.wfile.write(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    def kill_if_abandoned(self, process):
        with contextlib.suppress(ConnectionError):
            self.connection.recv(1)
        with contextlib.suppress(psutil.Error):
            for each in [process, *process.children(recursive=True)]:
                each.kill()


def become(request, descriptors):
    """Take on the state of the process that asked."""
    os.setsid()
    wanted = request["descriptors"]
    spare = max(*wanted, *descriptors) + 1
    copies = [os.dup2(descriptor, spare + index) for index, descriptor in enumerate(descriptors)]
    os.closerange(0, spare)
    for copy, number in zip(copies, wanted, strict=True):
        os.dup2(copy, number)
        os.close(copy)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.argv[:], sys.path[:], tempfile.tempdir = request["argv"], request["path"], None
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = text_stream(1, sys.stdout, request["is_unbuffered"])
    sys.stderr = sys.__stderr__ = text_stream(2, sys.stderr, request["is_unbuffered"])
    if request["has_faulthandler"]:
        faulthandler.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules["numpy.random"].seed()


def text_stream(descriptor, old, is_unbuffered):
    raw = open(descriptor, "wb", 0 if is_unbuffered else -1, closefd=False)  # noqa: SIM115
    return io.TextIOWrapper(raw, old.encoding, old.errors, None, old.line_buffering, is_unbuffered)


def run(module):
    """Call a module's `main`, and end as Python would. Return the exit code."""
    code = 0
    try:
        sys.modules[module].main()
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        code = 1
    if not isinstance(code, int):
        print(code, file=sys.stderr)
        code = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return code


def serve(address, *, with_torch):
    gc.disable()
    import_everything(with_torch=with_torch)
    gc.freeze()
    gc.enable()
    with Server(address, Handler) as server:
        print("ready", flush=True)
        while sys.stdin not in select.select([sys.stdin, server], [], [])[0]:  # The tests close it as they end.
            server.handle_request()
            server.collect_children()


if __name__ == "__main__":
    serve(sys.argv[1], with_torch="torch" in sys.argv)
