version: 1
name: released
steps:
  - {name: prepare, run: 'echo "GREETING=hello" >> "$KERNELPROOF_ENV"'}
  - {name: broken, run: "false"}
  - {name: blocked, run: "true", needs: broken}
  - {name: unit, pytest: checks.py, needs: prepare, triage: 1, timeout: 1m}
  - name: xml
    run: echo '<testsuite><testcase classname="A" name="b"/></testsuite>' > out.xml
    results: out.xml
  - name: gemm
    backend: "kernels.py:loses_a_term"
    device: cpu
    triage: 0
    cases:
      - {op: matmul, dtype: f32, m: 9, n: 8, k: [16, 33]}
expect:
  - {when: {suite: unit, id: "*known*"}, xfail: a known fault}
