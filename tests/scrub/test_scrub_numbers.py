"""A number survives the filter only where it is known to be safe, and no address or credential does."""

import contextlib
import random
import re

import pytest
from test_scrub import scrubbed

import kernelproof
from kernelproof.ops import REGISTRY, all_operations
from kernelproof.ops.key_values import Gradients, spell
from kernelproof.ops.matmul import plain_mutants
from kernelproof.results.outcome import Outcome, Result
from kernelproof.results.scrubbed import scrubbed as scrubbed_run
from kernelproof.results.sources import read_sources
from kernelproof.scrub.fields import Secrets

# Some of these stand beside a safe number elsewhere, as in `exit code 1` or `2 failed`.
VOCABULARY = """the of at in is per with peak rate clock cache line code status size count free units lanes gemm kernel
    device queue error signal passed failed from to port speed score value budget worst map where rows values runs
    Bandwidth NumDies tok_per_s L3 W N_CU python rocm gfx950 bf16 a.cc a.py""".split()  # noqa: SIM905
NUMBERS = """777 7777 77777777777 777.7 7.777 7,777,777 7.777e+07 0x777f 777% 777x 777ms 7777GiB 77:77.7 7h777m -777
    ID777f cu777 777/777 7_777 777..7777 777.77.7""".split()  # noqa: SIM905
MARKED = re.compile("7{3}|7[.]7")


def random_sentence(draw):
    """Free text with marked numbers, in none of the forms that are safe."""
    words = draw.choices(VOCABULARY, k=draw.randint(2, 7))
    for _ in range(draw.randint(1, 3)):
        number = draw.choice(["{}", "{}", "({})", "[{}]", '"{}"', "<b>{}</b>", "\x1b[1m{}\x1b[0m"])
        words.insert(draw.randint(1, len(words)), number.format(draw.choice(NUMBERS)))
    return words[0] + "".join(draw.choice([" ", " ", " ", ": ", "=", ", ", "\t", " | "]) + word for word in words[1:])


def test_no_number_survives_in_text_of_random_wording():
    draw = random.Random(0)
    left = scrubbed("".join(f"{random_sentence(draw)}\n" for _ in range(5000)))
    assert [line for line in left.splitlines() if MARKED.search(line)] == []


@pytest.mark.parametrize(
    ("line", "left"),
    [
        ("out of memory: wanted 9000000000, have 81 of 96", "out of memory: wanted #, have # of #"),
        ("a request for 9000000000 failed", "a request for # failed"),
        ("ComputeUnits: 320, cache line 128", "ComputeUnits: #, cache line #"),
        ("loading Library_HH_CU320_ID74b9_gfx950.co", "loading Library_HH_#_gfx950.co"),
        ("Cijk_MT64x64x32_WGMXCC8_WGMXCCG320", "Cijk_MT64x64x32_#"),
        ('{"rate": 1.5e4, "p99": [3, 4]}', '{"rate": #, "#": [#]}'),
        ("1.7x faster than gfx942", "# faster than gfx942"),
        ("  py311: FAIL code 1 (9.1=setup[1.2]+cmd[7.9] seconds)", "  py311: FAIL code 1 (#=setup[#]+cmd[#] seconds)"),
        ("    Which is: 320", "    Which is: #"),
        ("grid size 320x1x1, busy [ 97%]", "grid size #, busy [ #%]"),
        ("times.csv:41.5 a.yaml:41.5", "times.csv:# a.yaml:#"),
        ("matmul:m=8,n=8,k=8,us=13,tflops=9.5", "matmul:m=8,n=8,k=8,us=#,tflops=#"),
        ("n: 320 CUs, k = 2400 MHz, version 2.6 GHz", "n: #, k = #, version #"),
        ("chip:units=320,clock=2", "chip:units=#,clock=#"),
        ("  worst   41.5\n  map     41.5", "  worst   #\n  map     #"),
        ("f32 and f75, i8 and i7", "f32 and f#, i8 and i#"),
        ("/home/ci/rack12/src/gemm_16.cc:40:3: error", "/home/ci/#/src/gemm_16.cc:40:3: error"),
        ("took [NON-XML-CHAR-0x1B][32m41.5[NON-XML-CHAR-0x1B][0m ms", "took #"),
        ("took \uff11\uff12 ms at \u0664\u0661 GB/s, or \u06f8\u06f1", "took # at #/s, or #"),
        ("10⁹ flops on 814 mm² or ½ of é", "# flops on # # or # of é"),
        ("n = 812 iterations/s, batch: 41 tokens per second", "n = # iterations/s, batch: # tokens per second"),
        ("k: 750 W, m = 41 °C, n: 97 %, N=12 milliseconds", "k: # W, m = # °C, n: # %, N=#"),
        ("cuda-12.5 ms, and 41 tests in a minute", "#, and # tests in a minute"),
        ("test gemm::b_8 ... bench: 41,203 ns/iter (+/- 812)", "test gemm::b_8 ... bench: #/iter (+/- #)"),
        ("|   1  NVIDIA Graphics Device   On  |", "#"),
        ("A.b on MI#x1B[1m355X, or MI\\x1b[1m355X", "A.b on #, or #"),
    ],
)
def test_a_number_goes_whatever_its_wording(line, left):
    assert scrubbed(line).replace("<redacted>", "#") == left


@pytest.mark.parametrize(
    ("line", "left"),
    [
        ("route fdab:cdef::beef and [fe80::a%eth0]:22", "route # and [#%#]:#"),
        ("route fdab:a:b:c:d:e:f:a", "route #"),
        ("ether aa:bb:cc:dd:ee:ff, AA-BB-CC-DD-EE-FF, aabb.ccdd.eeff", "ether #, #, #"),
        ("on ca:fe.0", "on #"),
        ("ssh -p 22 builder@quiet-lab ls", "ssh -p # # ls"),
        ("ssh quietlab; scp a quietlab:/tmp", "ssh #; scp a #:/tmp"),
        ("ssh -4 quietlab", "ssh -# #"),
        (
            "slurmstepd-quietlab: error: *** JOB 8 ON quietlab CANCELLED",
            "slurmstepd-#: error: *** JOB # ON # CANCELLED",
        ),
        ("salloc: Nodes quietlab,calmlab are ready for job", "salloc: Nodes # are ready for job"),
        ("Could not resolve host: quietlab", "Could not resolve host: #"),
        ("Connecting to quietlab...", "Connecting to #"),
        ("scheduled on big-rack4-north today", "scheduled on # today"),
        ("Linux quietlab 6.8.0\nsrun: error: quietlab: task", "Linux # #\nsrun: error: #: task"),
        ("DB_PASS=abc AUTH=abc", "DB_PASS=# AUTH=#"),
        ("HOSTNAME=quietlab", "HOSTNAME=#"),
        ("via cache.quiet.example", "via #"),
        ("pip -i https://ci:p/a'ss@word@wheels/simple now", "pip -i https://# now"),
        ("POST http://hooks/services/abc?sig=xyz failed", "POST http://# failed"),
        ("HF_TOKEN=abcdef, password: 'two words'", "HF_TOKEN=#, password: '#'"),
        ("Authorization: Basic abcdef", "Authorization: #"),
        ("curl -u ci:abc --token abc", "curl -u # --token #"),
        ("using ghp_abcdefghijklmnopqrstuvwxyz", "using #"),
        ("GPU-abcdefabcdefabcd, id deadbeefcafe", "GPU-#, id #"),
        ("job abcdefab-abcd-abcd-abcd-abcdefabcdef", "job #"),
    ],
)
def test_addresses_hosts_ids_and_credentials_go(line, left):
    assert scrubbed(line).replace("<redacted>", "#") == left


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("a.py::test_b[fd00:1::7-128]", "a.py::test_b[#-128]"),
        ("a.py::test_b[https://ci:abc@wheels/v2]", "a.py::test_b[https://#/v2]"),
        ("a.py::test_b[gfx950_CU320.yaml-320cu]", "a.py::test_b[gfx950_#.yaml-#]"),
        ("a.py::test_b[GPU-0a1b2c3d4e5f6a7b]", "a.py::test_b[GPU-#]"),
        ("a.py::test_b[#x16]", "a.py::test_b[#x16]"),
        ("a.py::test_b[12-16-32-64-16-32-1::2]", "a.py::test_b[12-16-32-64-16-32-1::2]"),
    ],
)
def test_a_name_loses_its_identities_and_keeps_its_sizes(name, left):
    assert Secrets().name(name).replace("<redacted>", "#") == left
    assert scrubbed(f"{name} PASSED").replace("<redacted>", "#") == f"{left} PASSED"


@pytest.mark.parametrize(
    "line",
    [
        "gemm_f16_128.cc:40: Failure",
        "kernel.cu(12): error: no such name",
        '  File "/src/test_a.py", line 12, in test_b',
        "run.sh: line 3: make: command not found",
        "make[2]: *** [Makefile:12: all] Error 2",
        "the process ended in mid-test, with exit code 134",
        "Command 'make' returned non-zero exit status 2.",
        "py3: exit 1 (<redacted>)",
        "[==========] Running 1204 tests from 2 test suites.",
        "[----------] 4 tests from Gemm/0",
        "[  FAILED  ] 2 tests, listed below:",
        "[  FAILED  ] Gemm.2x2",
        " 2 FAILED TESTS",
        "collected 1,204 items / 3 deselected / 1201 selected",
        "=== 2 failed, 1199 passed, 1 warning in <redacted> ===",
        "___ TestGemm.test_tile[128-64] ___",
        "ERROR tests/test_fp8_128.py - ImportError",
        "67% tests passed, 1 tests failed out of 3",
        "    Start 12: gemm_128",
        " 5/12 Test  #5: gemm_64 ........Subprocess aborted***Exception:",
        "\t  6 - conv_3x3 (SEGFAULT)       gpu quick",
        "test gemm::tile_128 ... FAILED",
        "---- gemm::tile_128 stdout ----",
        "thread 'gemm::tile_128' panicked at src/gemm.rs:88:9:",
        "test result: FAILED. 14 passed; 1 failed; 2 ignored; 0 measured; 0 filtered out",
        "process didn't exit successfully: `k` (signal: 11, SIGSEGV: invalid memory reference)",
        "error[E0308]: mismatched types",
        "BM_Gemm/128/64   ERROR OCCURRED: 'no solution'",
        "Step 4/9 : RUN make",
        "Dockerfile:23",
        "The command 'make' returned a non-zero code: 2",
        "Command exited with non-zero status 3",
        "FAILED: [code=1] gemm.cpp.o",
        "ERROR: HTTP error 403 while getting a wheel",
        '{"exit_code": 3}',
        "[12/340] Building CXX object gemm.cpp.o",
        "platform linux -- Python 3.11.7, pytest-8.3.2, torch 2.7.0+rocm6.3",
        "hipBLASLt version: 100500",
        "libhipblaslt.so.1.2 for gfx90a and sm_90a in bf16_r, f8e4m3fnuz and float32 on x86_64",
        "M=128, N = 64, K: 32, shape (3, 4), torch.Size([5, 6])",
        "MIOpenDriver conv -n 4 -c 32 --in_h 112 --fil_w 3 --forw 1",
        "FAILED layers.py:softmax:rows=8191,width=5000 [gpu]",
        "TRIAGE Gemm/0.Size128: intermittent: fails in 1 of 3 runs alone (33%)",
        "--- shard2: failure: 1,200 failed, 3 not-run",
    ],
)
def test_what_explains_a_failure_stays(line):
    assert scrubbed(line) == line


@pytest.mark.parametrize("operation", REGISTRY)
def test_the_sizes_of_every_operation_stay_in_free_text(operation):
    listed = "".join(f"see {problem} again\n" for problem in kernelproof.problems(f"edges:{operation}"))
    assert scrubbed(listed) == listed, "an id needs a key `dtype` with `always_shown=True`; see also the next test"


def spelled_values(key):
    """Some values of each form that a key takes, as an id spells them."""
    documented = re.findall("`([^`]+)`", getattr(key.parse, "accepted_values", ""))
    texts = ["1", "77", "-0.5", "1e-12", "3x3", "3+0+5", "-1..6", "bf16", "f8e4m3", *documented]
    if key.parse == Gradients.parse:  # It takes any text for the names of inputs, which the problem checks later.
        texts = ["1", "bias+x"]
    for text in texts:
        with contextlib.suppress(kernelproof.InputError):
            yield spell(key.parse(text))


def list_for(values):
    if any(re.match(r"-|\d.*[.e]", value) for value in values):
        return "_REAL_KEYS"
    return "_WHOLE_KEYS" if any(value[0].isdigit() for value in values) else "_TYPE_KEYS"


@pytest.mark.parametrize("op", all_operations(), ids=lambda op: op.problem_class.__name__)
def test_the_value_of_every_key_stays_and_so_do_the_sizes_after_it(op):
    to_do = []
    for name, key in op.schema.keys.items():
        lines = {value: f"see {op.name}:dtype=f32,{name}={value},m=77 again" for value in spelled_values(key)}
        if lost := [value for value, line in lines.items() if scrubbed(line) != line]:
            to_do.append(f"add `{name}` to {list_for(lost)} in scrub/safe.py, or logs lose {name}={lost[0]}")
    assert not to_do, "\n".join(to_do)


@pytest.mark.parametrize(
    "what", ["the partial tile stops early", "writes into the padding", "a race in 1 run of 3", "alpha dropped"]
)
def test_our_own_diagnosis_stays(what, tmp_path):
    (mutant,) = (each for each in plain_mutants.mutants() if each.what == what)
    verdict = kernelproof.check(mutant.kernel, mutant.problem, repeat=mutant.repeat)
    reason = "; ".join(filter(None, [verdict.reason, verdict.cause]))
    failure = Result("gtest", "A.b", Outcome.FAILED, reason, str(verdict), source="sizes2.txt:12", symptom="wrong")
    (tmp_path / "a.log").write_text("[ RUN      ] A.b\n")
    run = read_sources([str(tmp_path / "a.log")])
    run.results[:] = [failure]
    assert scrubbed_run(run, Secrets()).results == [failure]


@pytest.mark.parametrize(
    "line",
    [
        "a race; only under load, in 12 of 100 calls, and in none on an idle GPU: look for a missing barrier or fence",
        "intermittent, as a race is: calls on the same data gave 1,204, 0, 77 wrong values",
        "3 of 387 values differ in their bits between m=130 and m=129",
        "1,024 of 1,048,576 values of dw1 differ in their bits between tokens2=4096 and tokens2=1",
        "3 of 387 values differ in their bits between two calls on the same data",
        "with signal SIGSEGV; it reads past the end of w1, where an unmapped page was put",
        "  cause   it needs more alignment than 16 bytes, or depends on its operands' addresses",
        "see matmul:m=8,n=9,k=10,rounding=truncate,stream=default,dtype=bf16,ldd=16 again",
        "see attention:batch=2,rounding=truncate,stream=default,heads=3,dim=64 again",
        "fails only in company: 0 of 3 runs alone; returns under load: fails in 2 of 3 runs beside another process",
        "fails only in company: it failed among other tests, but passes in 3 of 3 runs alone",
        "rerunning 1 failed test of axpy-test, each alone in a fresh process, 3 times; --triage 0 turns this off",
        "rerunning 1,204 failed tests of unit, marked as flaky, to measure how often each fails",
        "rerunning 2 failed tests of unit while another process loads the GPU, since each passes alone",
        "12 more findings are not shown; results.jsonl in the --out folder has them all",
        "  and 12 more, listed in results.jsonl in the --out folder",
        "does not return under load: passes in 3 of 3 runs beside another process on the GPU",
        "in out1, 1,212 indexes repeat another of their row",
        "about 3 elements past the end of a tensor of the shape (5, 7) that it had allocated",
        "the kernel returned 2 new values, where the reference has: out0, out1, out2",
        "the kernel's fc1.weight has the shape (25, 16), and the reference's (24, 16)",
        "the kernel has no parameter for the reference's fc1.bias, of the shape (24,)",
        "the kernel's out1 has no gradient",
        "  bound   estimated; 9 of 10 values would show a relative error of 1.7% in out0, 4.1e-06 in dx",
        "  bound   estimated; ties leave 12% of out1 free; any value will do for 3.1% of out2",
        "  also    wrong values in out1, out2",
        "  note    only the example's values were tried in x1, x2: to try other values, give a domain in inputs=",
        "FAILED rms_norm(bf16[40,64], f32[64], f32[])",
        '  rerun   kernelproof.check(kernel, p.at(rows=12, x1_dim1=40, dtype="f32"), device="cpu", seed=0)',
        "wrong: and 1,212 more; all of them, and no right one, have BLOCK=32, num_stages=3",
        "a.py:31: it would pass zeros (4 of 12 calls), a negated result (4 of 12 calls); first in a.py::test_b",
        "2 of 17 assertions would pass a wrong result",
    ],
)
def test_a_verdicts_counts_and_sizes_stay(line):
    assert scrubbed(line) == line


@pytest.mark.parametrize(
    ("line", "measured"),
    [
        ("each value of y1 is within its bound, but together they are 0.39% too large on average", "0.39"),
        ("each value is within its bound, but together they scatter 4.1 times as widely as rounding explains", "4.1"),
        ("  errors  over 16,384 distinct values, that is 3.2 times what chance may give", "3.2"),
        ("  cause   the results are 0.39% too small", "0.39"),
        ("  cause   the results are too high by 1.5e-05", "1.5e-05"),
        ("  cause   row 3 is wrong; the values are 2.5 times the right ones; 16 terms are lost", "2.5"),
        ("3 of 387 values differ in their bits between m=130 and us=129", "129"),
        ("the clock drops only under load, in 777 of its calls", "777"),
        ("  bound   estimated; ties leave 12% of out1 free; the clock is 777", "777"),
    ],
)
def test_a_verdicts_measured_values_go(line, measured):
    assert scrubbed(line) == line.replace(measured, "<redacted>")


def test_a_line_does_not_depend_on_the_earlier_ones_of_its_shape():
    lines = ["an H100 in f32 on box7", "an H123 in f75 on box8", "a.py::t[H100-box7]", "a.py::t[H123-box8]"]
    left = ["an # in f32 on #", "an # in f# on #", "a.py::t[#-#]", "a.py::t[H123-box8]"]
    for step in (1, -1):
        assert scrubbed("\n".join(lines[::step]), host="box7").replace("<redacted>", "#").split("\n") == left[::step]


def test_scrubbing_again_changes_nothing():
    draw = random.Random(1)
    once = scrubbed("".join(f"{random_sentence(draw)}\n" for _ in range(1000)))
    assert scrubbed(once) == once
