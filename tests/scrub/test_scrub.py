"""What the log filter removes, what it keeps, and that cutting a log anywhere changes neither."""

import gzip
import os
import random
import re
import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelproof
from kernelproof.scrub.stream import LONGEST_LINE, Scrubber

COMMAND = [sys.executable, "-m", "kernelproof", "scrub"]
BENCH = "[0]:transA,transB,batch_count,m,n,k,a_type,num_cu,hipblaslt-Gflops,us,norm_error\n"
BENCH_ROW = "    T,N,1,2304,3,8192,bf16_r,304,2864.5,13.25,2.5e-07\n"
TENSILE = "run,problem-progress,solution-progress,operation,problem-sizes,solution,validation,time-us,enqueue-time\n"
TENSILE_ROW = '0,0/1,5/419,Contraction_l_Ailk,"(128,64,1,256)",Cijk_MT64x64_MI16x16,FAILED,4.5,2026-01-02 03:04:05.6\n'
MEASURED = re.compile(r"flops|GB/s|us$|freq|MCLK|_cu$|gran|mem_|efficiency|time$", re.IGNORECASE)


def scrubbed(text, *patterns, **options):
    scrubber = Scrubber(map(re.compile, patterns), **options)
    return (scrubber.feed(text.encode()) + scrubber.close()).decode()


@pytest.mark.parametrize(
    ("line", "left"),
    [
        (
            "[       OK ] _/matmul_test.matmul/quick_f16_128_5s (12 ms)",
            "[       OK ] _/matmul_test.matmul/quick_f16_128_5s",
        ),
        ("[==========] 3 tests from 1 test suite ran. (1207 ms total)", "[==========] 3 tests from 1 test suite ran."),
        ("=== 2 failed, 1 passed in 789.12s (0:13:09) ===", "=== 2 failed, 1 passed in # (#) ==="),
        ("E   assert 98765.4 > 100000", "E   assert # > #"),
        ("E   assert 3 == 4", "E   assert # == #"),
        ("E    +  where 98765.4 = speed()", "E    +  where # = speed()"),
        ("Expected: (speed) > (floor), actual: 98765.4 vs 1e+05", "Expected: (speed) > (floor), actual: # vs #"),
        ("assert ['N', '64...98765.4'] == []", "assert ['N', '#...#'] == []"),
        ("FAILED a.py::test_b[1] - assert 812.5 == 900 ± 9.0e+00", "FAILED a.py::test_b[1] - assert # == # ± #"),
        ("FAILED a.py::test_b[1] - assert 812.5 == 90...", "FAILED a.py::test_b[1] - assert # == #..."),
        ("E   assert 900 ± 9 == 812.5", "E   assert # ± # == #"),
        ("E     Obtained: 812.5\nE     Expected: 900 ± 9", "E     Obtained: #\nE     Expected: # ± #"),
        ("Max absolute difference: 87.5\nE  0 | 812.5 | 900 ± 9", "Max absolute difference: #\nE  # | # | # ± #"),
        ("power 750W at 812 TF/s on MI_450X", "power # at #/s on #"),
        ("Device: AMD Eng Sample: 100-000000", "#"),
        ("E   Failed: 2864.5", "E   Failed: #"),
        ("0.52s call     a.py::test_one", "# call     a.py::test_one"),
        ("1/2 Test #1: gemm ....   Passed    0.01 sec", "1/2 Test #1: gemm ....   Passed    #"),
        ("real\t1m2.345s", "real\t#"),
        ("Linking done (3s), 12.5 secs elapsed, 7 µs", "Linking done (#), # elapsed, #"),
        ("# Cijk_Ailk_00_Final: 12.345", "# Cijk_Ailk_#_Final: #"),
        ("# End - Cijk_Ailk_00 - 12.345", "# End - Cijk_Ailk_# - #"),
        ("2026-01-02T03:04:05.678Z started", "# started"),
        ("50%|##| 5/10 [00:03<00:03, 1.61it/s]", "#%|##| #/# [#<#/s]"),
        ("reached 1234.5 TFLOPS and 5.3 TB/s", "reached # and #/s"),
        ("GFLOPS: 1234.5 Time (us) = 3.5", "GFLOPS: # Time (us) = #"),
        (
            '<testsuite name="a" time="0.5" hostname="box7" tests="2">',
            '<testsuite name="a" time="#" hostname="#" tests="2">',
        ),
        ('{"id": "a", "duration_s": 0.25}', '{"id": "a", "duration_s": #}'),
        ("on an mi300x, an MI355X and an H200 or GB200", "on an #, an # and an # or #"),
        ("[ RUN      ] Gemm.on_MI300A_only", "[ RUN      ] Gemm.on_#_only"),
        ("at 0000:c1:00.0 of ci-7.lab.example.com (10.1.2.3)", "at # of # (#)"),
        ("Device ID 0 : a chip gfx1250", "#"),
        ("  SERIAL NUMBER: 6922", "#"),
        ("  Marketing\x1b[1m Name\x1b[0m: a chip", "#"),
        ("\x1b(B\x1b[m812 TFLOPS on \x1b(B\x1b[mMI355X", "# on #"),
        ("\x1b[m\x0f812 TFLOPS on \x1b[38:5:1mMI355X", "# on #"),
        ("\x1b]0;a title\x07812 TFLOPS on MI\x1b]8;;file:///a\x1b\\355X", "# on #"),
        ("simd_count 1216", "simd_count #"),
        ("| N/A   34C    P0   71W / 700W |", "| N/A   #    #   # / # |"),
        ("FAILED a.py::test_firmware[1,2] - firmware 77 is old", "FAILED a.py::test_firmware[1,2]#"),
        ("a.py::test_b SKIPPED (needs VBIOS 113)", "a.py::test_b SKIPPED#"),
        ("T,N,1,28[ RUN      ] Gemm.one", "#,#,#,#[ RUN      ] Gemm.one"),
        ("13.25", "#"),
        ("[2026-08-01T12:00:01.123Z] 13.18", "[#] #"),
        ("\ufeff12.5 ms, **12.3 ms**, <td>1 s</td>, 10-12ms", "#, **#**, <td>#</td>, #"),
        (
            "K=4096 TFLOPS=1234.5 k=64 ms=0.12 latency_us=3 and GFLOPS 12.5",
            "K=4096 TFLOPS=# k=64 ms=# latency_us=# and GFLOPS #",
        ),
        ("K: 4096 GFLOPS: 98765.4", "K: 4096 GFLOPS: #"),
        ('"serialNumber": "6922"', "#"),
        ("TYPE: HBM3e", "#"),
        ("a GB10 and an H100_SXM", "a # and an #_SXM"),
        ("3/3 Test #3: firmware_load ....***Timeout 1500.02 sec", "3/3 Test #3: firmware_load ....***Timeout #"),
        ("a.py::test_g[16MB] PASSED in 3 s", "a.py::test_g[16MB] PASSED in #"),
    ],
)
def test_secrets_go(line, left):
    assert scrubbed(line).replace("<redacted>", "#") == left


@pytest.mark.parametrize(
    "line",
    [
        "[ RUN      ] Device.firmware_is_current",
        "[  FAILED  ] Sizes/Gemm.runs/3, where GetParam() = (128, 64, 1)",
        "tests/test_a.py::test_wait[5s] PASSED                      [ 50%]",
        "tests/test_a.py::test_conv[N1_H100_W100-b200-1,2] FAILED",
        "[       OK ] Gemm/Size.Run/4GB",
        "tests/test_a.py::test_g[serial=True-size=16MB-a[0]-128,256] PASSED",
        "tests/test_firmware.py ..F.   [ 50%]",
        "\t  2 - serial_number (Failed)",
        "test_uuid (mod.Case.test_uuid) ... FAIL",
        "H=8 W=8 and H: 8 W: 8 in TF32 tiles",
        "n=4 s=3 r=3 with version: 1.2.0.4",
        "FAILED matmul:m=4095,n=4095,k=1000,dtype=f32",
        "  506,435 of 16,769,025 values are wrong (3.02%) in the exact pass",
        "  worst   out[4087, 822] = 66, allowed: exactly 128",
        "hipblaslt-bench -m 128 -n 64 -k 32 --alpha 1.000000 --transA T",
        "Cijk_Ailk_MT256x256_MI128x16x1 on gfx1250-strict, gfx942:xnack-",
        "g++ -Wl,-rpath,/usr/local/lib main.cc:12:3: error: no such name",
        "    lock = threading.local()  # naïve",
    ],
)
def test_verdicts_names_and_sizes_stay(line):
    assert scrubbed(line) == line


@pytest.mark.parametrize("prefix", ["", "12: ", "[gw0] "])
@pytest.mark.parametrize(
    ("header", "row", "left"),
    [
        (BENCH, BENCH_ROW, "    T,N,1,2304,3,8192,bf16_r,#,#,#,2.5e-07\n"),
        (TENSILE, TENSILE_ROW, '0,0/1,5/419,Contraction_l_Ailk,"(128,64,1,256)",Cijk_MT64x64_MI16x16,FAILED,#,#\n'),
    ],
)
def test_a_row_keeps_its_known_columns(prefix, header, row, left):
    lines = [prefix + each for each in (header, "other output\n", row)]
    first, _, last = scrubbed("".join(lines)).replace("<redacted>", "#").splitlines(keepends=True)
    assert (first, last) == (prefix + header, prefix + left)


def test_our_own_problems_stay():
    listed = "".join(f"FAILED {problem}\n" for problem in kernelproof.problems("edges"))
    assert scrubbed(listed) == listed


def test_a_verdict_after_a_rows_last_value_stays():
    assert scrubbed(TENSILE + TENSILE_ROW.strip() + "[  FAILED  ] A.b (1 ms)").endswith(",<redacted>[  FAILED  ] A.b")


def test_a_new_column_shows_nothing():
    log = BENCH.replace(",m,", ",board,m,") + BENCH_ROW.replace(",2304,", ",Big Secret Board,2304,")
    assert scrubbed(log).splitlines()[1].startswith("    T,N,1,<redacted>,2304,3,")


@pytest.mark.parametrize("before", ["", BENCH, TENSILE.replace("validation,time-us", "time-us,validation")])
def test_a_row_without_its_header_keeps_its_sizes_and_verdict(before):
    assert (
        scrubbed(before + TENSILE_ROW).replace("<redacted>", "#") == before + '#,#,#,#,"(128,64,1,256)",#,FAILED,#,#\n'
    )


def test_a_header_cut_in_a_name_does_not_make_it_a_size():
    assert scrubbed("transA,transB,k,n\nT,N,64,304\n").endswith("T,N,64,<redacted>\n")


def planted(log):
    """Each measurement becomes sevens, which nothing else has."""
    names = []
    for line in log.replace("7", "8").splitlines():
        fields = re.findall(r'"[^"]*"|[^,]+', line)
        if "transA" in line or "problem-sizes" in line:
            names = fields
        elif len(fields) == len(names):
            marks = [re.sub(r"\d", "7", field) for field in fields]
            yield ",".join(m if MEASURED.search(n) else f for n, f, m in zip(names, fields, marks, strict=True)), True
            continue
        elif "SCLK" in line or "maxGridDimX" in line:
            line = re.sub(r"\d", "7", line)
        yield line, line.count(",") > 6


def assert_nothing_survives(log, rounds):
    whole = list(planted(log))
    assert sum("7" in line for line, _ in whole) >= 2
    for seed in range(rounds):
        draw = random.Random(seed)
        lines = []
        for line, is_a_row in whole[(first := draw.randrange(len(whole) // 2)) : first + 12]:
            cut = draw.randrange(len(line) + 1)
            head, tail, end = line[:cut], line[cut:], draw.choice(["\n", "\r\n"])
            damaged = [
                head + end,
                tail + end,
                head + end + tail + end,
                f"{head}[ RUN      ] A.b{end}{tail}{end}",
                head,
                "",
            ]
            lines.append(draw.choice(damaged) if is_a_row and draw.random() < 0.5 else line + end)
        data = "".join(lines).encode()
        cuts = sorted(draw.choices(range(len(data) + 1), k=20))
        scrubber = Scrubber()
        given_out = b"".join(scrubber.feed(data[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True))
        given_out += scrubber.close()
        assert b"7" not in given_out, (seed, data.decode(), given_out.decode())
        assert given_out.decode() == scrubbed(data.decode())


@pytest.mark.slow
def test_no_measurement_survives_cut_rows():
    assert_nothing_survives((BENCH + BENCH_ROW * 2 + TENSILE + TENSILE_ROW * 2) * 2, 3000)


@pytest.mark.slow
def test_no_measurement_survives_in_real_logs(real_data):
    logs = [*sorted(real_data.glob("rocm-libraries-2026/*.log")), real_data / "rocblas-bench/gemm_gfx90a.csv"]
    assert_nothing_survives("".join(log.read_text() for log in logs[:-1]) * 2, 1500)
    assert_nothing_survives(logs[-1].read_text(), 1500)


def test_real_device_listings_keep_only_the_target(real_data):
    left = scrubbed((real_data / "devices/rocminfo/mi300x_x4.txt").read_text())
    assert "gfx942" in left
    assert not re.search(r"MI300|EPYC|Xeon|GPU-|\b304\b|\b2100\b|\(0x[0-9a-f]+\)", left)


PIECES = [
    "\r",
    "\n",
    "\r\n",
    "\x1b[3",
    "1m",
    "\0",
    "MI3",
    "00X",
    " 12",
    " ms",
    "é",
    "box",
    "pass",
    " word",
    BENCH,
    BENCH_ROW,
]


@given(st.lists(st.sampled_from(PIECES), max_size=30))
def test_bytes_one_at_a_time_give_the_same(pieces):
    scrubber = Scrubber([re.compile(r"pass\s+word")], host="box")
    given_out = b"".join(scrubber.feed(bytes([byte])) for byte in "".join(pieces).encode()) + scrubber.close()
    assert given_out.decode() == scrubbed("".join(pieces), r"pass\s+word", host="box")


def test_a_line_past_the_limit_goes_whole():
    scrubber = Scrubber()
    given_out = b"".join(map(scrubber.feed, [b"a" * LONGEST_LINE, b"\nb", *[b"b" * LONGEST_LINE] * 3, b"b\nc\n"]))
    assert given_out == b"a" * LONGEST_LINE + b"\n<redacted: too long a line>\nc\n"


def test_utf_16_does_not_slip_through():
    done = subprocess.run(COMMAND, input="ran on an MI300X\n".encode("utf-16"), capture_output=True, check=True)
    assert done.stdout.endswith(b"ran on an <redacted>\n")


def test_each_line_comes_out_before_the_next_goes_in(tmp_path):
    (tmp_path / "mine").write_bytes("\ufeffÉtoile-\\d+\r\n\r\n".encode())
    (tmp_path / "ours").write_text("venice")
    command = [
        *COMMAND,
        "--pattern",
        "lab [a-z]",
        "--pattern-file",
        tmp_path / "mine",
        "--pattern-file",
        tmp_path / "ours",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        for secret in ("étoile-9", "LAB B", "Venice", socket.gethostname()):
            process.stdin.write(f"in {secret} ".encode() + b"\xff\n")
            assert process.stdout.readline() == b"in <redacted> \xff\n"
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("pattern", "cause"), [("(", "not a valid regular expression"), ("a*", "matches an empty text")]
)
def test_a_bad_pattern_lets_nothing_through(pattern, cause):
    done = subprocess.run([*COMMAND, "--pattern", pattern], input="a\n", capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("text", "cause"), [("a\n\nsecret(", "mine:3 is not a valid regular"), ("\n", "holds no pattern")]
)
def test_a_bad_file_of_patterns_is_named_and_not_shown(text, cause, cli, tmp_path):
    (tmp_path / "mine").write_text(text)
    done = cli("scrub", "--pattern-file", "mine")
    assert (done.returncode, cause in done.stderr, "secret" in done.stderr) == (2, True, False)


@pytest.mark.parametrize("command", [["scrub"], ["report", "a.log"]])
def test_a_file_of_patterns_that_is_not_utf_8_is_refused(command, tmp_path):
    (tmp_path / "a.log").write_text("[ RUN      ] A.b\nétoile\n")
    (tmp_path / "mine").write_bytes("étoile".encode("latin-1"))
    done = subprocess.run(
        [*COMMAND[:-1], *command, "--pattern-file", "mine"], cwd=tmp_path, input=b"a", capture_output=True, check=False
    )
    assert (done.returncode, done.stdout) == (2, b"")
    assert b"mine:1" in done.stderr
    assert b"toile" not in done.stderr


@pytest.mark.parametrize(("arguments", "way_out"), [([], b"zcat"), (["test.log"], b"scrub < FILE")])
def test_a_compressed_log_or_a_files_name_is_refused(arguments, way_out):
    done = subprocess.run([*COMMAND, *arguments], input=gzip.compress(b"MI300X"), capture_output=True, check=False)
    assert (done.returncode, done.stdout, way_out in done.stderr) == (2, b"", True)


@pytest.mark.parametrize("redirection", ["<&-", ">&-", ">/dev/full"])
def test_a_log_that_cannot_be_copied_is_an_error(redirection):
    command = ["bash", "-c", f'"$@" {redirection}', "-", *COMMAND]
    done = subprocess.run(command, input="a\n", capture_output=True, text=True, check=False)
    assert (done.returncode, "is not whole" in done.stderr) == (3, True), done.stderr


def test_it_starts_without_numpy():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:]]
    assert "numpy" not in subprocess.run(command, input="", capture_output=True, text=True, check=True).stderr


@pytest.mark.parametrize(
    ("line", "left"),
    [
        ("falcon_gflops: 1234.5", "#: #"),
        ("on bringup7.falcon.example.com now", "on # now"),
        ("a falcon-mi450-b0 board", "a # board"),
        ("on lab-mi450-07, and on rack3.mi450.example.com", "on #, and on #"),
        ("assert {'name': 'fal...lops': 1234.5} == {}", "assert {'name': '#...#': #} == {}"),
        ("ssh apollo.lab-mi450-07.corp.com", "ssh #"),
        ("FAILED a.py::test_a - Error: no image for Falc...", "FAILED a.py::test_a - Error: no image for #..."),
        ("Running 'build'...FAILED", "Running 'build'...FAILED"),
        ("test_a.py F...", "test_a.py F..."),
        ("BM_gemm items_per_second=9.9T/s", "BM_gemm items_per_second=#/s"),
    ],
)
def test_one_secret_does_not_hide_the_cue_to_another(line, left):
    assert scrubbed(line, r"falcon(_\w+|-\w+-b0)?", host="lab-mi450-07").replace("<redacted>", "#") == left


@given(st.lists(st.sampled_from([*PIECES, " time: ", ".example.com", "'", "..."]), max_size=30))
def test_a_pattern_only_ever_takes_more_away(pieces):
    without, with_one = (scrubbed("".join(pieces), *patterns, host="box") for patterns in ([], ["word|ime"]))
    letters = iter(without)
    assert all(letter in letters for letter in with_one.replace("<redacted>", ""))
    assert "word" not in with_one


def test_the_variables_patterns_hold_wherever_text_is_given_out(cli, tmp_path):
    (tmp_path / "a.log").write_text("[ RUN      ] A.falcon\n")
    (tmp_path / "kernelproof.yaml").write_text("version: 1\nsteps: [{name: a, run: 'kernel=falcon; echo a$kernel'}]")
    secret = {"KERNELPROOF_SCRUB_PATTERNS": "falc.n"}
    filtered = subprocess.run(COMMAND, input="a falcon", env=os.environ | secret, capture_output=True, text=True)
    for done in (filtered, cli("report", "a.log", **secret), cli("run", **secret)):
        assert ("<redacted>" in done.stdout + done.stderr, "falcon" in done.stdout + done.stderr) == (True, False)
