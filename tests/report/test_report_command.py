"""`kernelproof report`, and the webhook that it posts to."""

import http.server
import json
import re
import shutil
import subprocess
import sys
import threading

import pytest
from made_up_runs import a_run, report_of, saved

from kernelproof.report import webhook
from kernelproof.report.reporting import send


@pytest.fixture
def server():
    received, release = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.path, self.rfile.read(int(self.headers.get("Content-Length", 0)))))
            if self.path.startswith("/hang"):
                release.wait(30)
                return
            self.send_response(int(self.path[1:4]))
            self.send_header("Location", "/200")
            self.end_headers()

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{listening.server_port}", received
        release.set()
        listening.shutdown()


def test_a_failed_send_warns_without_the_url(server, tmp_path):
    url, received = server
    report = report_of(a_run({"a": "passed"}))
    assert send(report, f"{url}/204?token\n") is None
    warnings = [send(report, each) for each in (f"{url}/500?token", f"{url}/302?token", f"{url}/a token")]
    warnings += [send(report, url.replace("http", "https") + "/token"), send(report, f"file://{tmp_path}/token")]
    warnings.append(webhook.post("{}", f"{url}/hang?token", time_limit_s=0.2))
    for warning, said in zip(warnings, ["500", "redirect", "not valid", "reached", "https://", "in time"], strict=True):
        assert said in warning
        assert not re.search(r"token|127\.0", warning)
    assert "/200" not in [path for path, _ in received]


def test_a_team_with_only_logs_gets_a_nightly_report(cli, faulty, tmp_path, server):
    def night(name, faults):
        for index in "01":
            variables = {"FAULTS": faults, "GTEST_TOTAL_SHARDS": "2", "GTEST_SHARD_INDEX": index}
            with (tmp_path / f"{name}{index}.log").open("w") as log:
                subprocess.run([faulty], env=variables, stdout=log, stderr=log, check=False)

    night("old", "fail@1,fail@6")
    night("new", "alarm@4,fail@3")
    assert cli("report", "blas=old*.log", "--out", "history/1").returncode == 1
    url, received = server
    github = {"GITHUB_SHA": "abc123", "GITHUB_REF_NAME": "main", "GITHUB_HEAD_REF": "", "WEBHOOK_URL": f"{url}/200"}
    for earlier in (["--history", "history", "--out", "history/2"], ["--previous", "blas=old*.log"]):
        done = cli("report", "blas=new*.log", *earlier, "--format", "json", "--send", **github)
        found = json.loads(done.stdout)
        assert (done.returncode, done.stderr, json.loads(received[-1][1])) == (1, "", found)
        assert [found[key] for key in ("outcome", "failed_step", "commit")] == ["tests_incomplete", "blas", "abc123"]
        expected = {"1": "passed", "3": "failed", "4": "timeout", "6": "not-run", "8": "not-run"}
        assert {each["test"][-1]: each["outcome"] for each in found["tests"]} == expected
        assert sum(found["counts"]["blas"].values()) == 10
    assert "2 not-run" in cli("report", "history/2").stdout


def test_two_files_that_repeat_a_test_warn_of_an_unquoted_glob(cli, tmp_path):
    for name in ("new", "old1", "old2"):
        (tmp_path / name).write_text("[ RUN      ] A.b\n\x1b(B\x1b[m[       OK ] \x1b(B\x1b[mA.b (1 ms)\n")
    found = json.loads(cli("report", "new", "--previous", "old1", "old2", "--json").stdout)
    assert found["counts"]["gtest"]["passed"] == 2
    assert re.fullmatch(r"new and old2 repeat tests of the suite gtest.* --previous 'old/\*.log'", *found["warnings"])


def test_a_quiet_log_claims_no_fix(cli, tmp_path):
    (tmp_path / "old.log").write_text(
        "F. [100%]\n== short test summary info ==\nFAILED t.py::a\n1 failed, 1 passed in 1s"
    )
    (tmp_path / "new.log").write_text("s. [100%]\n1 passed, 1 skipped in 1s\n")
    done = cli("report", "new.log", "--previous", "old.log", "--json", "--send", WEBHOOK_URL="")
    assert [(each["test"], each["change"]) for each in json.loads(done.stdout)["tests"]] == [("t.py::a", "unknown")]
    assert (done.returncode, "-rA" in done.stderr, "WEBHOOK_URL" in done.stderr) == (0, True, True)


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        ("good blas=none-*.log", 3, "no file matches none-*.log"),
        ("empty.log", 3, "holds no tests"),
        ("none.log", 2, "none.log: no such file"),
        ("good --previous none", 2, "none: no such file"),
        ("good --format htm", 2, "did you mean 'html'"),
        ("good --json --format csv", 2, "two formats"),
        ("good --out good", 2, "already holds a run"),
        ("good copy", 2, "two inputs hold the suite 'unit'"),
        (".", 2, "give its logs as './*.log'"),
        ("blas=good", 2, "is a folder"),
    ],
)
def test_missing_and_bad_input(cli, tmp_path, arguments, code, said):
    shutil.copytree(saved(a_run({"a": "passed"}), tmp_path / "good"), tmp_path / "copy")
    (tmp_path / "empty.log").touch()
    done = cli("report", *arguments.split())
    assert (done.returncode, said in done.stdout + done.stderr) == (code, True), done


def test_scrub_covers_the_output_and_the_saved_run_and_needs_no_numpy(tmp_path):
    (tmp_path / "a.log").write_text("[ RUN      ] A.on_MI300X\nzeus took 12.5 ms\n[  FAILED  ] A.on_MI300X (4321 ms)\n")
    flags = ["a.log", "--pattern", "zeus", "--out", "run", "--format", "html"]
    command = [sys.executable, "-X", "importtime", "-m", "kernelproof", "report", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    text = done.stdout + "".join(path.read_text() for path in (tmp_path / "run").iterdir())
    assert "took <redacted>" in text
    assert not re.search(r"MI300X|zeus|12\.5 ms|4\.321", text)
    assert "numpy" not in done.stderr
