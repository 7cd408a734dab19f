# What cuBLASLt is known to get wrong. docs/explanation/findings.md describes each entry.
expect:
  - when: {<<: &hopper {version: {nvidia-cublas: 13.1}, target: sm_90, backend: "cublaslt*", op: matmul}, act: gelu_tanh, dtype: bf16}
    xfail: GELU gives Inf above half the largest f32
    symptom: "(algo=66): overflow"
  - when: {<<: *hopper, act: gelu_tanh, dtype: [f16, bf16]}
    xfail: the sum is stored in the output's type before GELU or its gradient is applied
    symptom:
      - "(algo=24): overflow"
      - "(algo=11): NaN where a number is due"
      - "(algo=13): NaN where a number is due"
      - "(algo=16): NaN where a number is due"
      - "(algo=24): NaN where a number is due"
      - "(algo=41): NaN where a number is due"
      - "(algo=42): NaN where a number is due"
      - "(algo=56): NaN where a number is due"
      - "(algo=11): intermediate results are rounded"
      - "(algo=13): intermediate results are rounded"
      - "(algo=16): intermediate results are rounded"
      - "(algo=23): intermediate results are rounded"
      - "(algo=24): intermediate results are rounded"
      - "(algo=41): intermediate results are rounded"
      - "(algo=42): intermediate results are rounded"
  - when: {<<: *hopper, act: gelu_tanh, backward: 1, dtype: [f16, bf16]}
    xfail: the sum is rounded to the output's type before it is multiplied by GELU's slope
    symptom:
      - "(algo=66): intermediate results are rounded"
      - "(algo=16): overflow"
      - "(algo=23): overflow"
      - "(algo=35): overflow"
      - "(algo=42): overflow"
      - "(algo=56): overflow"
  - when: {<<: *hopper, dtype: [f16, bf16], k: ">8192"}
    xfail: some splits of K lose its last terms
    symptom: "(algo=66): N terms are missing"
  - when: {<<: *hopper, beta: 1, dtype: [f16, bf16]}
    xfail: the product is rounded before C is added
    symptom: before C is added
  - when: {<<: *hopper, dtype: [f16, bf16], bias: [f16, bf16]}
    xfail: the product is rounded before the bias is added
    symptom:
      - "(algo=21): intermediate results are rounded"
      - "(algo=23): intermediate results are rounded"
      - "(algo=24): intermediate results are rounded"
  - when: {<<: *hopper, dtype: [f8e4m3, f8e5m2], k: 16}
    xfail: a split of K into more parts than it has terms counts them many times
    symptom: ["(algo=66): the values are N times the right ones", "(algo=66): wrong values in the exact pass"]
  - when: {<<: *hopper, tf32: 1, out: [f64, f16, bf16]}
    xfail: with TF32, the output is written as f32 whatever its type
  - when: {<<: *hopper, dtype: i8}
    xfail: one tile size reads past the end of an input
    symptom: "(algo=20): the kernel raised AcceleratorError: CUDA error: an illegal memory access"
  - when: {<<: *hopper, dtype: i8, out: f32}
    xfail: i8 products are added in f32
    symptom: ["(algo=11): wrong values in the accuracy pass", "(algo=11): wrong values in the special pass"]
