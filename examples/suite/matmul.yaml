include: common.yaml

Known bugs:
  - {name: tails, M: 129, known_bug_platforms: gfx1100}

Tests:
  - name: tails
    category: quick
    function: {matmul: [*f32, *f16]}
    M: [127, 129]
    beta: [0, 2]

  # Not on gfx1250: the kernels for long sums are not ported yet.
  - name: long_sums
    K: 4096..8192..4096
    gpu_arch: '9(0a|42|50)'

  - name: fp8_fnuz
    precision: *fp8_fnuz
    gpu_arch: '942'

  - name: fp8
    precision: *fp8
    gpu_arch: '950|120\d'
