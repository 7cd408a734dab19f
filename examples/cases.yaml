# kernelproof run examples/cases.yaml
cases:
  - matmul:m=512,n=512,k=512
  - op: matmul  # A list multiplies out: 2 × 2 × 3 cases.
    dtype: [f16, bf16]
    layout: [nn, nt]
    m: [1, 33, 257]
    n: 256
    k: 1024
  - {op: matmul, m: 65, n: 65, k: 65, alpha: 1e-3, beta: 1, lda: +3}
