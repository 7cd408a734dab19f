# The FP8 shapes of PyTorch's inductor tests. On gfx94X, take dtype: f8e4m3fnuz.
#   kernelproof run examples/fp8_grid.yaml --backend torch --backend torch-compile --backend torch-autotune --csv fp8.csv
cases:
  - &tensor
    {op: matmul, dtype: f8e4m3, out: bf16, layout: nt, scale: tensor, fast_acc: 1,
     m: [1, 3, 33, 257, 1024], k: [16, 32, 1024], n: [16, 2048]}
  - {<<: *tensor, scale: row, bias: bf16}
  - &small {<<: *tensor, scale: [tensor, row], bias: [none, bf16], fast_acc: [0, 1], m: 16, k: 16, n: 32}
  - {<<: *small, m: 1024, k: 1024, n: 512}
  - {<<: *small, scale: row, k: 32}
  - {<<: *small, scale: tensor, out: f32, bias: none}
  - {<<: *small, scale: tensor, out: f32, bias: none, m: 1024, k: 1024, n: 512}
  - &blocks {<<: *tensor, scale: 1x128, scale_b: [1x128, 128x128], fast_acc: 0, m: 16, n: 256, k: 256}
  - {<<: *blocks, m: 1024, n: 512, k: 1024}
  - {<<: *blocks, m: 32768, n: 4096, k: 4096}
