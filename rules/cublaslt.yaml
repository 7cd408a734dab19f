# What cuBLASLt is known to get wrong. docs/explanation/findings.md describes each entry.
expect:
  - when: {<<: &hopper {version: {nvidia-cublas: 13.1}, target: sm_90, backend: "cublaslt*", op: matmul}, act: gelu_tanh, dtype: bf16}
    xfail: GELU gives Inf above half the largest f32
    symptom: "(algo=66): overflow"
  - when: {<<: *hopper, act: gelu_tanh, dtype: [f16, bf16]}
    xfail: the sum is stored in the output's type before GELU or its gradient is applied
    symptom: ["(algo=24): NaN where a number is due", "(algo=24): overflow", "(algo=24): intermediate results are rounded"]
  - when: {<<: *hopper, act: gelu_tanh, backward: 1, dtype: [f16, bf16]}
    xfail: the sum is rounded to the output's type before it is multiplied by GELU's slope
    symptom: ["(algo=35): overflow", "(algo=66): intermediate results are rounded"]
  - when: {<<: *hopper, dtype: [f16, bf16], k: ">8192"}
    xfail: some splits of K lose its last terms
    symptom: "(algo=66): N terms are missing"
  - when: {<<: *hopper, beta: 1, dtype: [f16, bf16]}
    xfail: the product is rounded before C is added
    symptom: before C is added
