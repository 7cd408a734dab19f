# A whole lane for a tiny library, on the CPU. It needs g++, GoogleTest's sources, clang, lld, pytest and tox.
#   kernelproof run examples/lane/kernelproof.yaml
version: 1
name: axpy
gate: {label: run-hardware-tests, paths: [examples/lane]}
scrub: {patterns: ['falcon-\w+']}

steps:
  - name: host
    run: |
      make build/axpy-test
      echo "AXPY_BUILD=$PWD/build" >> "$KERNELPROOF_ENV"
  - {name: kernels, build: kernels, target: [gfx942, gfx950], objects: build/objects}
  - {name: layout, audit: build/objects, target: [gfx942, gfx950], needs: kernels}
  - {name: axpy, gtest: "${AXPY_BUILD}/axpy-test", workers: 2, timeout: 1m, needs: host}
  - {name: bindings, pytest: tests, needs: host}
  - {name: generator, run: tox -q, cwd: generator, results: [reports/unit.xml, reports/common.xml]}
  - name: gemm
    backend: numpy
    cases:
      - {op: matmul, dtype: [f32, bf16], m: [1, 33], n: 64, k: [16, 1025]}

expect:
  - {when: {suite: axpy, id: Axpy.ZeroAlphaIgnoresNan}, xfail: x is read though alpha is 0}
