version: 1
name: every key
target: [gfx942, gfx1260]
chips: chips.yaml
env: {LEVEL: 1}
host: {runners: 4, one_gpu: true, gpu_lock: locks, hand_back: true}
sdk: {install: [tox==4.30.2], index: "${INDEX}", cache: wheels}
compiler: {found: clang --version, expected: echo 22}
gate: {label: run-hardware-tests, paths: [src, "tests/*.py"]}
scrub: {patterns: ['falcon-\w+'], files: patterns.txt}
report: {history: nights, webhook: HOOK}
rules: rules.yaml
versions: {hipblaslt: 1.2.0}
setup:
  - {name: login, run: "true"}
steps:
  - {name: make, run: make, cwd: ., env: [A=b], results: "*.xml", timeout: 20m, total_timeout: 1h}
  - {name: layout, audit: lib, target: gfx942, needs: make}
  - name: kernels
    build: kernels
    target: [gfx942, gfx950]
    require: fp8
    flags: -O2
    objects: objects
    <<: &tests {timeout: 90, workers: 2, keyword: a, allow: [unsupported, oom], triage: 2}
  - {name: gtest, gtest: program, filter: "*quick*", args: -v, <<: &foreign {<<: *tests, loads: lib, startup_timeout: 2m, harmless_exit: 3}}
  - {name: pytest, pytest: checks.py -x, python: python3, <<: *foreign}
  - name: cases
    cases: [smoke, {op: matmul, dtype: f32, m: [1, 2], n: 3, k: 4}]
    backend: "kernels.py:loses_a_term"
    device: cpu
    arrays: numpy
    include: .
    declare: tf32
    repeat: 2
    solutions: all
    seed: 7
    <<: *tests
cleanup:
  - {name: tidy, run: "true"}
expect:
  - {when: {suite: gtest, id: "*gsu*"}, flaky: a race, until: 2027-02-01}
