# What cuSPARSELt is known to get wrong. docs/explanation/findings.md describes each entry.
expect:
  - when: &hopper {version: {nvidia-cusparselt-cu13: 0.8}, target: sm_90, backend: "cusparselt*", op: matmul}
    xfail: a result of -Inf becomes NaN
    symptom: Inf turns into NaN
  - when: {<<: *hopper, act: [relu, clamp]}
    xfail: ReLU of -Inf is NaN
    symptom: NaN where a number is due
  - when: {<<: *hopper, out: [f8e4m3, f8e5m2]}
    xfail: a result of -Inf becomes NaN, and does not saturate
    symptom: NaN where a number is due
  - when: {<<: *hopper, acc: f16}
    xfail: with sums in f16, a result of -Inf becomes 0
    symptom: NaN or Inf is swallowed
  - when: {<<: *hopper, sparse: b, bias: [f32, f16, bf16], bias_axis: m}
    xfail: &axis with a sparse B, the bias and the vector of alphas are applied to the columns
    symptom: &misread [wrong values, the values are, the results are, NaN where a number is due, is read, intermittent, overflow, never written, signs are flipped, illegal memory access]
  - when: {<<: *hopper, sparse: a, bias: [f32, f16, bf16], bias_axis: n}
    xfail: *axis
    symptom: *misread
  - when: {<<: *hopper, sparse: b, alpha_vector: 1}
    xfail: *axis
    symptom: *misread
  - when: {<<: *hopper, c: separate, batch: ">1", id: ["*stride_c=*", "*stride_d=*", "*view_c=*"]}
    xfail: C is read with the output's batch stride
    symptom: *misread
  - when: {<<: *hopper, out: i32}
    xfail: &rounded an i32 result is rounded to f32
    symptom: wrong values in the special pass
  - when: {<<: *hopper, out: i32, alpha: ">64", k: ">512"} # Ordinary sums then pass 2^24 too.
    xfail: *rounded
    symptom: wrong values in the accuracy pass
  - when: {<<: *hopper, dtype: [f8e4m3, f8e5m2]}
    xfail: &narrow FP8 products are added in the matrix unit alone
    symptom: [bits are correct, the accumulator is narrow]
  - when: {<<: *hopper, dtype: [f8e4m3, f8e5m2], k: ">8192"} # The few wrong values are all too small, as after a truncation.
    xfail: *narrow
    symptom: results are truncated
  - when: {<<: *hopper, batch: ">65535"}
    xfail: the compressor fails with more than 65,535 batches
    symptom: cusparseLtSpMMACompress gives INTERNAL_ERROR
