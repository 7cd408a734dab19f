"""`kernelproof scrub` on four kinds of log, beside a sed script that does a small part of its work.

python benchmarks/scrub.py
"""

import os
import random
import subprocess
import sys
import tempfile

MEGABYTES = 60
SED = r"/Device ID|GB memory|Marketing Name|Serial Number|firmware/Id; s/MI[0-9]{3}[A-Z]*/-/gI; s/ \([0-9]+ ms\)//"
COLUMNS = (  # Those of hipblaslt-bench in 2026.
    "transA,transB,grouped_gemm,batch_count,m,n,k,alpha,lda,stride_a,beta,ldb,stride_b,ldc,stride_c,ldd,stride_d,"
    "a_type,b_type,c_type,d_type,compute_type,scaleA,scaleB,scaleC,scaleD,amaxD,swizzle_a,swizzle_b,activation_type,"
    "bias_vector,bias_type,aux_type,rotating_buffer,flush,use_gpu_timer,hipblaslt-Gflops,hipblaslt-GB/s,us"
)
draw = random.Random(0)


def sizes(count, between):
    return between.join(str(draw.randrange(1, 9000)) for _ in range(count))


def gtest():
    name = f"_/matmul_test.matmul/pre_checkin_matmul_bias_relu_f16_rf16_rf16_rf16_rf32_r_NT_{sizes(9, '_')}"
    return f"[ RUN      ] {name}\n[       OK ] {name} ({draw.randrange(900)} ms)\n"


def pytest():
    return f"[gw1] [ 42%] PASSED Tensile/Tests/common/test_config.py::test_config[gemm/fp8_{sizes(3, 'x')}.yaml] \n"


def bench():
    row = f"T,N,0,{sizes(14, ',')},bf16_r,bf16_r,bf16_r,bf16_r,f32_r,0,0,0,0,0,0,0,none,1,f32_r,bf16_r,512,0,0"
    return f"Is supported 1 / Total solutions: 1\n[0]:{COLUMNS}\n    {row},{sizes(2, '.')},{sizes(2, '.')},1.5\n"


def build():
    return f"[{sizes(2, '/')}] Building CXX object library/src/CMakeFiles/blas.dir/kernels/gemm_{sizes(2, '_')}.cpp.o\n"


def measured(command, log):
    """Return the seconds of CPU time, and the peak MB."""
    log.seek(0)
    with subprocess.Popen(command, stdin=log, stdout=subprocess.DEVNULL) as process:
        usage = os.wait4(process.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3


for kind in (gtest, pytest, bench, build):
    with tempfile.TemporaryFile(buffering=0) as log:
        while log.tell() < MEGABYTES * 1e6:  # No block is repeated, since the filter remembers what it has seen.
            log.write("".join(kind() for _ in range(5000)).encode())
        size = log.tell() / 1e6
        ours, memory = min(measured([sys.executable, "-m", "kernelproof", "scrub"], log) for _ in range(3))
        theirs, _ = min(measured(["sed", "-E", SED], log) for _ in range(3))
    print(f"{kind.__name__:7} {size / ours:4.0f} MB/s in {memory:.0f} MB; sed {size / theirs:.0f} MB/s")
