"""Lines in the forms that libraries log, for the tests of their readers."""

BENCH = "hipblaslt-bench -m 40 -n 50 -k 60"
GEMM = "matmul:m=40,n=50,k=60,dtype=f16,layout=ttt"
CONV = "conv -n 2 -c 8 -H 9 -W 9 -k 4 -y 3 -x 3"
ROCBLAS_SUITE = """
Arguments: [function: c_char*64, M: c_int64, N: c_int64, K: c_int64, scan: c_int64, transA: c_char, transB: c_char,
            algo: c_int32, solution_index: c_int32]
Definitions: [&scanned [[-999]]]
Defaults: {function: gemm, M: 128, N: 2, K: 3, scan: *scanned, transA: N, transB: N}
Tests:
"""


def hipblaslt_trace(*, types="R_16F", epilogue="EPILOGUE_DEFAULT", scale="R_32F", batch="", c="0x30", tail=None):
    """D is 24x8, and the sum has 16 terms. A is transposed and padded."""

    def matrix(rows, cols, ld):
        batches = f" batch_count={batch} batch_stride={ld * cols + 8}" if batch else ""
        return f"[type={types} rows={rows} cols={cols} ld={ld}{batches}]"

    return (
        f"[2026-03-04 05:06:07][HIPBLASLT][88][Trace][rocblaslt_matmul] A=0x10 Adesc={matrix(16, 24, 20)} "
        f"B=0x20 Bdesc={matrix(16, 8, 16)} C={c} Cdesc={matrix(24, 8, 24)} D=0x30 Ddesc={matrix(24, 8, 24)} "
        f"computeDesc=[computeType=COMPUTE_32F scaleType={scale} transA=OP_T transB=OP_N epilogue={epilogue} "
        f"biasPointer=0x0] workSpace=0 workSpaceSizeInBytes=0 {tail or 'alpha=1 beta=0'} stream=0 \n"
    )
