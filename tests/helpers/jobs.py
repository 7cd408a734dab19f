"""What the tests of jobs share."""

import contextlib
import http.server
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import warm_start
from support import COMMAND, journal


def environment(**variables):
    return os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"} | variables


class Job:
    def __init__(self, folder):
        self.folder = folder
        self.out = folder / ".kernelproof/kernelproof"

    def start(self, text, *arguments, **variables):
        if text:
            (self.folder / "kernelproof.yaml").write_text(text)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*COMMAND, "run", *arguments], cwd=self.folder, env=environment(**variables), **pipes)

    def finish(self, process):
        self.stdout, self.stderr = process.communicate(timeout=300)
        assert "Traceback" not in self.stderr, self.stderr
        return process.returncode

    def run(self, text, *arguments, **variables):
        return self.finish(self.start(text, *arguments, **warm_start.environment(**environment(**variables))))

    def wait_for(self, name):
        deadline = time.monotonic() + 60
        while not (self.folder / name).exists():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    @property
    def report(self):
        return json.loads((self.out / "report.json").read_text())

    @property
    def verdict(self):
        return self.report["outcome"], self.report["failed_step"]

    @property
    def steps(self):
        return {step["name"]: step["conclusion"] for step in self.report["steps"]}

    def outcomes(self, suite):
        return {line["id"]: line["outcome"] for line in journal(self.out) if line["suite"] == suite}

    def everything(self):
        """All that it gave out, names of files too."""
        files = [path for path in (self.folder / ".kernelproof").rglob("*") if path.is_file()]
        return "\n".join([self.stdout, self.stderr, *(f"{path.name}\n{path.read_text()}" for path in files)])


@contextlib.contextmanager
def webhook():
    """Gives its URL, and the list of what it is sent."""
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/hook-token", received
        finally:
            server.shutdown()


class Repository(Job):
    """A job in a git repository of its own."""

    def __init__(self, folder):
        super().__init__(folder)
        folder.mkdir(exist_ok=True)
        self.git("init", "--quiet", "--initial-branch=main")

    def git(self, *arguments):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments]
        return subprocess.run(command, cwd=self.folder, check=True, capture_output=True, text=True).stdout.strip()

    def commit(self, files, subject="a change"):
        for name, text in files.items():
            (self.folder / name).write_text(text)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "-m", subject)
        return self.git("rev-parse", "HEAD")

    def snapshot(self):
        """Every file of the checkout and of .git, with its time and contents, and the refs, which git may repack."""
        files = (path for path in self.folder.rglob("*") if path.is_file() and path.name != "packed-refs")
        contents = {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}
        return contents, self.git("for-each-ref")


def junit(script):
    """A command that reports a test for each `check NAME COMMAND...` in the script, in r.xml."""
    return f"""check() {{
  name=$1; shift
  if "$@"; then echo "<testcase name='$name'/>"; else echo "<testcase name='$name'><failure/></testcase>"; fi
}}
{{ echo '<testsuite>'
{script}
echo '</testsuite>'; }} > r.xml
"""
