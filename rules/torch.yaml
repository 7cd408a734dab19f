# What stock PyTorch is known to get wrong. docs/explanation/findings.md describes each entry.
#   kernelproof run edges --backend torch --rules rules/torch.yaml
expect:
  # On a CPU.
  - when: {<<: &cpu {version: {torch: 2.13}, target: cpu, backend: [torch, "torch:*"]}, op: attention, causal: [1, end], scale: "<=0"}
    xfail: flash attention gives NaN when it is causal and its scale is not positive
    symptom: ["(flash): NaN where a number is due", "(flash): never written", "(flash): wrong values in the exact pass"]
  - when: {<<: *cpu, op: attention, kv_len: "<16"}
    xfail: with few keys, flash attention gives zeros for a query that holds NaN
    symptom: ["(flash): NaN or Inf is swallowed", "(flash): wrong values with NaN"]
  - when: {<<: *cpu, op: group_norm, layout: nhwc}
    xfail: channels-last group_norm takes its variance in one pass
    symptom: [a large mean, wrong values in the accuracy pass]
  - when: {<<: *cpu, op: group_norm, layout: nhwc, backward: [bias, weight, bias+weight]}
    xfail: channels-last group_norm's backward pass crashes if the input needs no gradient
    symptom: SIGSEGV
  - when: {<<: *cpu, op: group_norm, weight: 0, bias: 1, backward: [1, bias, bias+x]}
    xfail: group_norm's backward pass needs a weight beside a bias
    symptom: tensor does not have a device
  - when: {<<: *cpu, op: layer_norm, dtype: [f16, bf16], rows: ">32", backward: [1, weight, bias]}
    xfail: layer_norm adds up its parameters' gradients in the input's type
    symptom: [wrong values, results are truncated]
  - when: {<<: *cpu, op: batch_norm, dtype: f16, params: f16, backward: [1, x]}
    xfail: batch_norm's gradient overflows on large inputs
    symptom: overflow
  - when: {<<: *cpu, op: batch_norm, dtype: f16, params: f32, backward: [1, x], id: "*view_x=*"}
    xfail: the same with f32 parameters, if the input is not contiguous
    symptom: overflow
  - when: {<<: *cpu, op: batch_norm, n: 1, id: "*_grad=*"}
    xfail: batch_norm misreads a gradient whose axes of length 1 make its layout ambiguous
    symptom: wrong values in the exact pass
  - when: {<<: *cpu, op: batch_norm, training: 0, layout: nhwc, id: "*backward=*view_running_mean=*"}
    xfail: channels-last batch_norm's backward pass ignores the stride of the running mean
    symptom: [wrong values in the exact pass, intermittent, NaN]
  - when: {<<: *cpu, op: conv, dtype: [f16, bf16], backward: [1, w], n: ">4096"}
    xfail: the weight's gradient is added up over the batch in the input's type
    symptom: [wrong values, the results are too high, the results are too low]
  - when: {<<: *cpu, op: attention, dtype: [f16, bf16], heads: ">256", id: "*kv_heads=*backward=*"}
    xfail: flash attention adds up dK and dV over grouped heads in the input's type
    symptom: "(flash): wrong values in the exact pass"
  - when: {<<: *cpu, op: attention, dtype: [f16, bf16], len: ">8192", id: "*backward=*"}
    xfail: flash attention adds up dK and dV over blocks of queries in the input's type
    symptom: "(flash): wrong values in the exact pass"
  - when: {<<: *cpu, op: [layer_norm, group_norm, batch_norm], dtype: f16, eps: "<1e-9"}
    xfail: a norm of constant values, or its gradient, is NaN in f16 if eps is tiny
    symptom: [NaN where a number is due, Inf turns into NaN]
  - when: {<<: *cpu, op: conv, dtype: bf16, backward: [1, w], stride: ">1", padding: ">0"}
    xfail: a weight's gradient holds garbage where its tap meets only padding
    symptom: [intermittent, NaN, wrong values]
  - when: {<<: *cpu, op: conv, dtype: bf16, backward: [1, w], transposed: 1, padding: ">0", id: "*size=2x*x*"}
    xfail: the weight's gradient of a padded conv_transpose3d is wrong for a depth of 2
    symptom: [intermittent, NaN, wrong values]
  - when: {<<: *cpu, op: matmul, dtype: i8, layout: [nt, tn, tt]}
    xfail: _int_mm writes nothing if a column-major operand has one row
    symptom: never written
  - when: {<<: *cpu, op: matmul, dtype: i8, layout: [nt, tt], k: 1}
    xfail: the same, seen through an epilogue
    symptom: [wrong values in the exact pass, intermittent]
  - when: {<<: *cpu, op: matmul, dtype: i8, id: "*=broadcast_*"}
    xfail: _int_mm writes nothing if an operand is broadcast
    symptom: never written
  - when: {<<: *cpu, op: matmul, dtype: i8, out: [f32, f16, bf16], id: ["*view_a=broadcast_*", "*view_b=broadcast_*"]}
    xfail: the same for a broadcast, seen through an epilogue
    symptom: [wrong values in the exact pass, intermittent, overflow]
  - when: {<<: *cpu, op: matmul, dtype: bf16, dtype_b: i8, k: "%16!=0"}
    xfail: _weight_int8pack_mm reads past each row unless k is a multiple of 16
    symptom: [SIGSEGV, wrong values, NaN, intermittent, memory around an input is read]
  - when: {<<: *cpu, op: matmul, dtype: f64, id: &narrow_result ["*out=f16*", "*out=bf16*", "*out=f8*", "*aux=f16*", "*aux=bf16*"]}
    xfail: &twice a cast from f64 goes through f32, and so rounds twice
    symptom: &last_bit [wrong values in the accuracy pass, wrong values in the special pass, results are truncated]
  - when: {<<: *cpu, op: matmul, act: gelu}
    xfail: GELU gives Inf above half the largest f32
    symptom: overflow
  - when: {<<: *cpu, op: [layer_norm, rms_norm, group_norm, batch_norm], values: extreme, dtype: [f64, f32, bf16]}
    xfail: the squares of x overflow
    symptom: &on_the_way a formula overflows or underflows on the way
  - when: {<<: *cpu, op: attention, values: extreme, dtype: [f64, f32, bf16]}
    xfail: flash attention scales q·k, and divides its sum over V, after they have overflowed
    symptom: "(flash): the true result is in range"
  - when: {<<: *cpu, op: matmul, values: extreme, alpha: "!=1", dtype: [f64, f32, tf32, bf16]}
    xfail: alpha is applied to a huge operand first, or to a product that has overflowed
    symptom: *on_the_way
  - when: {<<: *cpu, op: conv, values: extreme, bias: 1, backward: [1, bias, bias+w, bias+x], dtype: [f64, f32, bf16]}
    xfail: the sum in the gradient of the bias overflows
    symptom: *on_the_way

  - when: {<<: *cpu, op: [layer_norm, group_norm, batch_norm], dtype: [f16, bf16]}
    override: {declare: partials}
    reason: statistics are kept in the input's type
  - when: {<<: *cpu, op: [attention, conv], dtype: [f16, bf16]}
    xfail: partial sums are rounded to the input's type
    symptom: intermediate results are rounded

  # On Hopper.
  - when: {<<: &hopper {version: {torch: 2.11}, target: sm_90, backend: [torch, "torch:*"]}, op: matmul, dtype: [f16, bf16], k: ">2048"}
    xfail: cuBLAS loses the last terms of some long sums
    symptom: terms are missing
  - when: {<<: *hopper, op: matmul, sparse: [a, b]}
    xfail: cuSPARSELt turns a result of -Inf into NaN
    symptom: Inf turns into NaN
  - when: {<<: *hopper, op: matmul, sparse: [a, b], out: i32}
    xfail: cuSPARSELt rounds an i32 result to f32
    symptom: wrong values in the special pass
  - when: {<<: *hopper, op: matmul, sparse: [a, b], dtype: f8e4m3}
    xfail: cuSPARSELt adds FP8 products in the matrix unit alone
    symptom: bits are correct
  - when: {<<: *hopper, op: matmul, sparse: a, dtype: [f16, bf16], id: ["*ldb=*", "*view_b=*"]}
    xfail: &strides a sparse product takes any dense operand that is not contiguous for a transposed one
    symptom: &misread [is read as contiguous, wrong values, overflow, intermittent]
  - when: {<<: *hopper, op: matmul, sparse: b, dtype: [f16, bf16], id: ["*lda=*", "*view_a=*"]}
    xfail: *strides
    symptom: *misread
  - when: {<<: *hopper, op: matmul, dtype: f8e4m3, scale_d: 1}
    xfail: _scaled_mm ignores scale_result
    symptom: times the right ones
  - when: {<<: *hopper, backend: "torch*", op: matmul, scale_b: 128x128, k: "%512!=0"}
    xfail: &unpadded _scaled_mm takes 128x128 scales unpadded, and cuBLASLt reads them as padded
    symptom: [wrong values in the exact pass, memory around an input is read, times the right ones]
  - when: {<<: *hopper, backend: "torch*", op: matmul, scale: 128x128, k: "%512!=0"}
    xfail: *unpadded
    symptom: [wrong values in the exact pass, memory around an input is read, overflow]
  - when: {<<: *hopper, op: matmul, dtype: [f8e4m3, f8e5m2], layout: ntt, bias: [f16, bf16]}
    xfail: _scaled_mm adds the bias to the rows of a column-major output
    symptom: [wrong values in the exact pass, the results are too high]
  - when: {<<: *hopper, op: matmul, dtype: f64, id: *narrow_result}
    xfail: *twice
    symptom: *last_bit
  - when: {<<: *hopper, op: matmul, dtype: [f8e4m3, f8e5m2], out: [f8e4m3, f8e5m2], scale: [row, 1x128, 128x128]}
    xfail: _scaled_mm passes scales by rows on to cuBLASLt for an FP8 output
    symptom: CUBLAS_STATUS_INVALID_VALUE
  - when: {<<: *hopper, op: matmul, sparse: [a, b], k: 16}
    xfail: the product with a small sparse matrix reads past the end of a buffer
    symptom: illegal memory access
  - when: {<<: *hopper, backend: "torch-compile*", op: matmul, dtype_b: [i4, u4]}
    xfail: inductor gives _convert_weight_to_int4pack a tensor that is not contiguous
    symptom: Expected in.is_contiguous()
  - when: {<<: *hopper, op: matmul, m: 1, layout: [nnt, ntt, tnt, ttt, tnnt]}
    xfail: addmm gives cuBLAS a bad leading dimension for a column-major output of one row
    symptom: CUBLAS_STATUS_INVALID_VALUE
  - when: {<<: *hopper, op: matmul, k: 0, bias: [f16, bf16, f32, f64], act: [relu, gelu_tanh]}
    xfail: if k is 0, _addmm_activation returns the bias without its activation
    symptom: wrong values in the exact pass
  - when: {<<: *hopper, op: matmul, dtype: [f16, bf16], dtype_b: [i4, u4, i8], m: 0}
    xfail: &empty_grid the kernels for integer weights are launched with an empty grid
    symptom: invalid argument
  - when: {<<: *hopper, op: matmul, dtype: [f16, bf16], dtype_b: i8, n: 0}
    xfail: *empty_grid
    symptom: invalid argument
  - when: {<<: *hopper, op: matmul, dtype: [f16, bf16], dtype_b: [i4, u4, i8], m: ">1048560"}
    xfail: the kernels for integer weights are launched with too large a grid
    symptom: invalid argument
  - when: {<<: *hopper, op: matmul, dtype: [f16, bf16], dtype_b: [i4, u4, i8]}
    xfail: the kernels for integer weights have offsets of 32 bits
    symptom: [illegal memory access, the wrong values begin]
  - when: {<<: *hopper, op: matmul, dtype_b: [i4, u4], offset_a: "%2!=0"}
    xfail: _weight_int4pack_mm takes an A that is not aligned
    symptom: misaligned address
  - when: {<<: *hopper, op: matmul, dtype: [bf16, f8e4m3], view_offsets: step}
    xfail: grouped matmuls ignore the stride of the offsets
    symptom: [device-side assert, unspecified launch failure]
  - when: {<<: *hopper, backend: "torch-compile*", op: quantize, exponent: [down, up]}
    xfail: with dynamic sizes, inductor widens an i32 before a bit cast
    symptom: Cannot bitcast data-type
  - when: {<<: *hopper, op: attention, dtype: [f16, bf16], scale: "<=0"}
    xfail: flash and cuDNN attention give NaN when the scale is not positive
    symptom: ["(flash): NaN where a number is due", "(flash): never written", "(cudnn): NaN where a number is due"]
  - when: {<<: *hopper, op: attention, dtype: [f16, bf16], scale: "<=0", id: ["*varlen=*", "*window=*", "*lse=*"]}
    xfail: the same, in serving attention
    symptom: NaN where a number is due
  - when: {<<: *hopper, op: attention, dtype: [f16, bf16], scale: "<0", backward: "!=0"}
    xfail: the same, where large logits leave gradients finite
    symptom: ["(flash): wrong values with logits near", "(cudnn): wrong values with logits near"]
  - when: {<<: *hopper, op: attention, masked_rows: 1}
    xfail: cuDNN attention does not give zeros for a query that sees no key
    symptom: "(cudnn): wrong values"
  - when: {<<: *hopper, backend: "torch*", op: attention, varlen: 1, len: 1}
    xfail: with grouped heads and one query at most, flash attention takes it that every sequence has one
    symptom: is invalid for input of size
  - when: {<<: *hopper, backend: "torch*", op: attention, causal: 0, window: ">=0", len: ">2"}
    xfail: with a window and more queries than keys, flash attention hides the last keys from the first queries
    symptom: [wrong values in the exact pass, never written]
  - when: {<<: *hopper, backend: torch-compile, op: attention, sinks: 1, lse: 1, len: "<128"}
    xfail: flex attention's kernel for decoding gives a log-sum-exp of -Inf for a query that holds NaN
    symptom: NaN or Inf is swallowed
  - when: {<<: *hopper, backend: torch-compile, op: attention, id: ["*page=*", "*sinks=*", "*softcap=*", "*kv_dtype=*"]}
    xfail: with symbolic sizes, flex attention gives wrong values or makes an illegal access
    symptom: "(dynamic)"
  - when: {<<: *hopper, op: attention, batch: 0}
    xfail: cuDNN attention returns None for an empty batch
    symptom: None
  - when: {<<: *hopper, op: attention, batch: 0, backward: "!=0"}
    xfail: the backward pass of memory-efficient attention divides by an empty batch
    symptom: SIGFPE
  - when: {<<: *hopper, op: attention, dtype: [f16, bf16], id: "*backward=*layout*"}
    xfail: cuDNN's plan for the backward pass is used again for an incoming gradient with other strides
    symptom: "(cudnn): wrong values in the exact pass"
  - when: {<<: *hopper, op: attention, broadcast: 1, kv_heads: 1, len: "%32==1"}
    xfail: with expanded K and V, memory-efficient attention masks a tile of one query wrongly
    symptom: "(efficient): wrong values"
  - when: {<<: *hopper, op: attention, pad: "%8!=0"}
    xfail: attention kernels are chosen for rows that are not aligned
    symptom: [misaligned address, "(cudnn): wrong values", mha_graph.execute, "(efficient): the kernel raised RuntimeError: query is not"]
  - when: {<<: *hopper, op: attention, id: ["*offset*", "*pad_*"]}
    xfail: attention kernels are chosen for one operand that is not aligned
    symptom: [misaligned address, "(cudnn): wrong values", mha_graph.execute, is not correctly aligned]
  - when: {<<: *hopper, op: attention, len: 1, layout: [bhdl, bldh]}
    xfail: memory-efficient attention is chosen for a single query whose stride is 1
    symptom: is not correctly aligned
  - when: {<<: *hopper, op: attention, dim: 1}
    xfail: flash attention is chosen for a single feature whose stride is not 1
    symptom: must have contiguous last dimension
  - when: {<<: *hopper, op: attention, batch: ">65535"}
    xfail: &grid attention kernels are launched with too large a grid
    symptom: [invalid argument, mha_graph.execute]
  - when: {<<: *hopper, op: attention, heads: ">65535"}
    xfail: *grid
    symptom: [invalid argument, mha_graph.execute]
  - when: {<<: *hopper, op: attention, heads: ">65535", kv_heads: "<=4"}
    xfail: cuDNN attention is wrong if more than 65,535 query heads share a head of K
    symptom: "(cudnn): wrong values in the exact pass"
  - when: {<<: *hopper, op: attention, backward: "!=0", batch: ">4096"}
    xfail: flash attention's backward pass leaves its buffers beyond 2^31 elements
    symptom: "(flash): the kernel raised AcceleratorError: CUDA error: an illegal memory access"
  - when: {<<: *hopper, op: attention, kv_len: "%64==0"}
    xfail: cuDNN attention's dQ is NaN if every logit is near -120
    symptom: "(cudnn): NaN where a number is due with logits near"
  - when: {<<: *hopper, op: [conv, batch_norm], layout: nhwc, offset: ">0"}
    xfail: cuDNN is given a channels-last tensor that is not aligned
    symptom: [misaligned address, CUDNN_STATUS_INTERNAL_ERROR]
  - when: {<<: *hopper, op: [conv, batch_norm], layout: nhwc, id: "*offset_*"}
    xfail: cuDNN is given one channels-last operand that is not aligned
    symptom: [misaligned address, CUDNN_STATUS_INTERNAL_ERROR]
  - when: {<<: *hopper, op: batch_norm, dtype: f16, params: f32, offset: ">0"}
    xfail: cuDNN is given an f16 input that is not aligned
    symptom: misaligned address
  - when: {<<: *hopper, op: conv, dtype: bf16, size: 571x1031x517}
    xfail: cuDNN's conv3d is wrong everywhere if one image has over 2^32 elements
    symptom: [wrong values in the exact pass, intermittent]
  - when: {<<: *hopper, op: conv, dtype: f32, filter: 5, backward: [1, w]}
    xfail: cuDNN's gradient of a 5x5 filter keeps only 8 bits
    symptom: wrong values in the exact pass
  - when: {<<: *hopper, op: conv, dtype: f16, filter: 5, backward: [1, w], groups: ">1", padding: ">2"}
    xfail: cuDNN's gradient of a 5x5 filter is not zero where its taps meet only padding
    symptom: wrong values in the exact pass
  - when: {<<: *hopper, op: conv, dtype: bf16, filter: 5, backward: [1, x]}
    xfail: cuDNN's gradient of the input of a 5x5 filter is inexact
    symptom: wrong values in the exact pass
  - when: {<<: *hopper, op: conv, dtype: [f16, bf16]}
    xfail: some cuDNN convolutions turn NaN into -Inf
    symptom: wrong values with NaN
  - when: {<<: *hopper, op: conv, dtype: bf16, backward: [1, x], filter: 3}
    xfail: cuDNN's gradient of the input can be -Inf where +Inf is due
    symptom: wrong values with Inf
  - when: {<<: *hopper, op: conv, dtype: f16}
    xfail: some cuDNN convolutions give 0 for -Inf
    symptom: NaN or Inf is swallowed
  - when: {<<: *hopper, op: conv, dtype: [f16, bf16], id: "*backward=*offset*"}
    xfail: cuDNN adds up gradients in 16 bits if an operand is not aligned
    symptom: intermittent
  - when: {<<: *hopper, op: conv, dtype: f16, transposed: 1, groups: ">1", backward: [1, w]}
    xfail: an Inf in the incoming gradient reaches taps of a depthwise filter that never meet it
    symptom: NaN where a number is due with Inf
  - when: {<<: *hopper, op: conv, dtype: [f16, bf16], groups: ">1"}
    xfail: cuDNN's kernels for small groups read past the end of an operand
    symptom: illegal memory access
  - when: {<<: *hopper, op: conv, k: ">65535"}
    xfail: a filter of over 2^31 elements causes an illegal access
    symptom: illegal memory access
  - when: {<<: *hopper, op: conv, c: ">4096", k: ">4096", groups: 1}
    xfail: the same, if the filter has many channels on both sides
    symptom: illegal memory access
  - when: {<<: *hopper, op: conv, groups: ">1"}
    xfail: a depthwise convolution refuses an output of over 2^31 elements
    symptom: canUse32BitIndexMath
  - when: {<<: *hopper, op: batch_norm, dtype: [f16, bf16], backward: [1, weight, bias, bias+weight]}
    xfail: batch_norm rounds the partial sums of its parameters' gradients to the input's type
    symptom: wrong values in the exact pass
  - when: {<<: *hopper, op: [batch_norm, group_norm], weight: 0, bias: 1, backward: "!=0"}
    xfail: the backward pass needs a weight beside a bias
    symptom: [tensor does not have a device, returned an invalid gradient]
  - when: {<<: *hopper, op: group_norm, dtype: f16, eps: "<1e-9"}
    xfail: a norm of constant values, or its gradient, is NaN in f16 if eps is tiny
    symptom: NaN where a number is due
  - when: {<<: *hopper, op: group_norm, groups: ">65535", backward: "!=0"}
    xfail: group_norm's backward pass is launched with too large a grid
    symptom: invalid argument
  - when: {<<: *hopper, op: layer_norm, rows: ">65536", backward: [bias, bias+x]}
    xfail: with many rows, layer_norm gives no gradient for the bias without one for the weight
    symptom: returned an invalid gradient
  - when: {<<: *hopper, op: batch_norm, running: 1, id: "*view_running_*"}
    xfail: batch_norm does not update running statistics that are strided
    symptom: wrong values
  - when: {<<: *hopper, op: batch_norm, dtype: f16, backward: "!=0"}
    xfail: batch_norm's gradient overflows on large inputs
    symptom: [overflow with, Inf turns into NaN with, NaN where a number is due with constant, wrong values with constant]
  - when: {<<: *hopper, op: [layer_norm, rms_norm], rows: ">1048576"}
    xfail: rows beyond 2^32 elements are never written
    symptom: [never written, the wrong values begin]
  - when: {<<: *hopper, op: [layer_norm, rms_norm, group_norm, batch_norm], values: extreme, dtype: [f64, f32, bf16]}
    xfail: the squares of x overflow
    symptom: *on_the_way
  - when: {<<: *hopper, op: attention, values: extreme, dtype: [f32, bf16]}
    xfail: fused attention scales q·k after it has overflowed
    symptom: *on_the_way
  - when: {<<: *hopper, op: conv, values: extreme, bias: 1, backward: [1, bias, bias+w, bias+x], dtype: [f64, f32, bf16]}
    xfail: the sum in the gradient of the bias overflows
    symptom: *on_the_way
  - when: {<<: *hopper, op: conv, values: extreme, dtype: f32, filter: 5}
    xfail: a convolution with a 5x5 filter overflows on a huge input
    symptom: *on_the_way
  - when: {<<: *hopper, op: matmul, values: extreme, alpha: "!=1", dtype: [f64, f32, tf32, bf16]}
    xfail: alpha is applied to a huge operand first, or to a product that has overflowed
    symptom: *on_the_way

  - when: {<<: *hopper, op: [group_norm, batch_norm], dtype: [f16, bf16]}
    override: {declare: partials}
    reason: statistics and partial sums are kept in the input's type
  - when: {<<: *hopper, op: conv, dtype: bf16, n: ">4096", backward: w}
    xfail: a large batch is split, and each part of the weight's gradient is rounded
    symptom: wrong values in the exact pass
  - when: {<<: *hopper, op: [layer_norm, rms_norm], dtype: [f16, bf16], rows: ">65536", backward: [1, weight, bias]}
    override: {declare: partials}
    reason: with many rows, parts of the parameters' gradients are kept in the input's type
  - when: {<<: *hopper, op: [matmul, conv], dtype: [f16, bf16]}
    xfail: some kernels round partial sums, or the product before they add C or a bias
    symptom: [before C is added, intermediate results are rounded]
