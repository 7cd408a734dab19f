# What stock PyTorch is known to get wrong. docs/findings.md describes each entry.
#   kernelproof run edges --backend torch --rules rules/torch.yaml
expect:
  - when: {version: &cpu_torch {torch: 2.13}, target: cpu, backend: &eager [torch, "torch:*"], op: attention, causal: 1, scale: "<=0"}
    xfail: flash attention gives NaN when it is causal and its scale is not positive
    symptom: ["(flash): NaN where a number is due", "(flash): never written"]
  - when: {version: *cpu_torch, target: cpu, backend: *eager, op: attention, kv_len: "<16"}
    xfail: with few keys, flash attention gives zeros for a query that holds NaN
    symptom: ["(flash): NaN or Inf is swallowed", "(flash): wrong values with NaN"]
  - when: {version: *cpu_torch, target: cpu, backend: *eager, op: group_norm, layout: nhwc}
    xfail: channels-last group_norm takes its variance in one pass
    symptom: a large mean
  - when: {version: *cpu_torch, target: cpu, backend: *eager, op: layer_norm, dtype: [f16, bf16], rows: ">1000", backward: [1, weight]}
    xfail: layer_norm adds up its weight's gradient in the input's type
    symptom: wrong values
  - when: {version: *cpu_torch, target: cpu, backend: *eager, op: matmul, dtype: i8, layout: [nt, tn, tt]}
    xfail: _int_mm writes nothing if a column-major operand has one row
    symptom: never written
  - when: {version: *cpu_torch, target: cpu, backend: *eager, op: matmul, act: gelu}
    xfail: GELU gives Inf above half the largest f32
    symptom: overflow

  - when: {version: *cpu_torch, target: cpu, backend: *eager, op: [attention, conv, layer_norm, group_norm, batch_norm], dtype: [f16, bf16]}
    xfail: statistics or partial sums are rounded to the input's type
    symptom: intermediate results are rounded
