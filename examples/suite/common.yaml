# A small schema in the format of hipBLASLt's test YAML.
Datatypes:
  - dtype:
      bases: [c_int]
      attr: {f32_r: 0, f16_r: 2, bf16_r: 14, f8_r: 28, f8_fnuz_r: 1000}
  - compute:
      bases: [c_int]
      attr: {c_f16_r: 0, c_f32_r: 2, c_xf32_r: 6}
  - {half: f16_r}

Arguments:
  - function: c_char*64
  - name: c_char*64
  - category: c_char*64
  - known_bug_platforms: c_char*64
  - gpu_arch: c_char*16
  - gpu_arch_exclude: c_char*16
  - M: c_int64*8
  - N: c_int64*8
  - K: c_int64*8
  - lda: c_int64*8
  - stride_a: c_int64*8
  - batch_count: c_int32
  - transA: c_char
  - transB: c_char
  - alpha: c_float
  - beta: c_float
  - a_type: dtype
  - b_type: dtype
  - c_type: dtype
  - d_type: dtype
  - compute_type: compute
  - grouped_gemm: c_int32
  - c_equal_d: c_bool
  - algo_method: c_int32
  - HMM: c_bool

Dictionary lists to expand: [transA_transB, matrix_size, precision, {function: precision}]

Precisions:
  - &f32 {a_type: f32_r, b_type: f32_r, c_type: f32_r, d_type: f32_r, compute_type: c_f32_r}
  - &f16 {<<: *f32, a_type: half, b_type: half, c_type: half, d_type: half}
  - &fp8 {<<: *f32, a_type: f8_r, b_type: f8_r}
  - &fp8_fnuz {<<: *f32, a_type: f8_fnuz_r, b_type: f8_fnuz_r}

Defaults:
  <<: *f32
  function: matmul
  category: nightly
  gpu_arch: ''
  gpu_arch_exclude: ''
  M: 16
  N: 16
  K: 16
  batch_count: 1
  transA: N
  transB: N
  alpha: 1
  beta: 0
  grouped_gemm: 0
  c_equal_d: false
  algo_method: 0
  HMM: false
