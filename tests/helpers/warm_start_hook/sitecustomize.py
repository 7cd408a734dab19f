"""Hand `kernelproof` and its workers to the server of `warm_start.py`, and stand in for them until they end.

Python imports this as it starts. Any other program, and any that the server declines, goes on to start as usual.
"""

# The modules `socket` and `signal` would take as long to import as Python takes to start.
import _signal
import _socket
import faulthandler
import marshal
import os
import sys


def entry_module():
    """Return the module that this process is about to run, if it is kernelproof's."""
    if sys.argv[0] == "-m":
        module = sys.orig_argv[-len(sys.argv)]
        return module if module.partition(".")[0] == "kernelproof" else None
    return "kernelproof" if sys.argv[0] == f"{sys.prefix}/bin/kernelproof" else None


def open_descriptors():
    numbers = [int(name) for name in os.listdir("/dev/fd")]  # noqa: PTH208
    return [number for number in numbers if os.path.exists(f"/dev/fd/{number}")]  # noqa: PTH110


def stand_in(address, module):
    descriptors, folder = open_descriptors(), os.getcwd()  # noqa: PTH109
    has_folder_on_path = sys.argv[0] == "-m" and not sys.flags.safe_path
    request = {
        "module": module,
        "executable": sys.executable,
        "argv": sys.argv,
        "path": [folder, *sys.path] if has_folder_on_path else sys.path,
        "folder": folder,
        "environment": dict(os.environ),
        "descriptors": descriptors,
        "is_unbuffered": sys.stdout.write_through,
        "has_faulthandler": faulthandler.is_enabled(),
    }
    server = _socket.socket(_socket.AF_UNIX)
    server.connect(address)
    rights = b"".join(number.to_bytes(4, sys.byteorder) for number in descriptors)
    server.sendmsg([b"+"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])
    server.sendall(marshal.dumps(request))
    with os.fdopen(server.detach()) as answers:
        if not (pid := answers.readline()):
            return
        for number in (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP):
            _signal.signal(number, lambda number, frame: os.killpg(int(pid), number))
        code = int(answers.readline())
    if code < 0:
        faulthandler.disable()
        if -code != _signal.SIGKILL:
            _signal.signal(-code, _signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


if os.environ.get("KERNELPROOF_TEST_SERVER") and entry_module():
    stand_in(os.environ["KERNELPROOF_TEST_SERVER"], entry_module())
