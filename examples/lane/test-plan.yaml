# The test plan of a pull request that should change no kernel and no result. It needs git, g++, GoogleTest's sources,
# clang and lld.
#   kernelproof run examples/lane/test-plan.yaml --base origin/main...
version: 1
name: axpy against its base
base: HEAD^ # In a pull request on GitHub, this is the branch that it goes into.

steps:
  - {name: host, run: make build/axpy-test}
  - {name: kernels, build: kernels, target: [gfx942, gfx950], objects: build/objects}

  # The base is built in a worktree of its own, and the two builds' code objects are compared kernel by kernel.
  - {name: same-kernels, diff: build/objects, needs: kernels}

  # Each failure is rerun on the base, and reported as new, not new, or intermittent on both.
  - name: axpy
    gtest: build/axpy-test
    needs: host
    matrix: {AXPY_SPLIT: [1, 2, 4]}
    repeat: 3
    loads: build # It must load this build's libaxpy.so, and no other.

  - {name: soak, gtest: build/axpy-test, needs: host, repeat: 200, "on": nightly}

expect:
  - {when: {id: Axpy.ZeroAlphaIgnoresNan}, xfail: x is read though alpha is 0}
