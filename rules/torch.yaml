# What stock PyTorch is known to get wrong. docs/findings.md describes each entry.
#   kernelproof run edges --backend torch --rules rules/torch.yaml
expect:
  - when: {<<: &cpu {version: {torch: 2.13}, target: cpu, backend: [torch, "torch:*"]}, op: attention, causal: 1, scale: "<=0"}
    xfail: flash attention gives NaN when it is causal and its scale is not positive
    symptom: ["(flash): NaN where a number is due", "(flash): never written"]
  - when: {<<: *cpu, op: attention, kv_len: "<16"}
    xfail: with few keys, flash attention gives zeros for a query that holds NaN
    symptom: ["(flash): NaN or Inf is swallowed", "(flash): wrong values with NaN"]
  - when: {<<: *cpu, op: group_norm, layout: nhwc}
    xfail: channels-last group_norm takes its variance in one pass
    symptom: a large mean
  - when: {<<: *cpu, op: layer_norm, dtype: [f16, bf16], rows: ">64", backward: [1, weight, bias]}
    xfail: layer_norm adds up its parameters' gradients in the input's type
    symptom: wrong values
  - when: {<<: *cpu, op: batch_norm, dtype: f16, params: f16, backward: [1, x]}
    xfail: batch_norm's gradient overflows on large inputs
    symptom: overflow
  - when: {<<: *cpu, op: conv, dtype: bf16, backward: [1, w], stride: ">1", padding: ">0"}
    xfail: a weight's gradient holds garbage where its tap meets only padding
    symptom: [intermittent, NaN, wrong values]
  - when: {<<: *cpu, op: matmul, dtype: i8, layout: [nt, tn, tt]}
    xfail: _int_mm writes nothing if a column-major operand has one row
    symptom: never written
  - when: {<<: *cpu, op: matmul, dtype: i8, layout: [nt, tt], k: 1}
    xfail: the same, seen through an epilogue
    symptom: [wrong values in the exact pass, intermittent]
  - when: {<<: *cpu, op: matmul, act: gelu}
    xfail: GELU gives Inf above half the largest f32
    symptom: overflow

  - when: {<<: *cpu, op: [layer_norm, group_norm, batch_norm], dtype: [f16, bf16]}
    override: {declare: partials}
    reason: statistics are kept in the input's type
  - when: {<<: *cpu, op: [attention, conv], dtype: [f16, bf16]}
    xfail: partial sums are rounded to the input's type
    symptom: intermediate results are rounded
