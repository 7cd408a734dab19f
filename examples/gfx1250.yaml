# The per-PR and nightly lane of hipBLASLt and TensileLite on an unreleased chip, for the root of ROCm/rocm-libraries.
# It has not run on such hardware: check its paths, its label and its versions against your tree.
version: 1
name: hipBLASLt on gfx1250
target: gfx1250-strict
host: {runners: 4, one_gpu: true, hand_back: true}
gate:
  label: run-gfx1250
  paths: [projects/hipblaslt, projects/hipblas-common, shared/origami, shared/rocroller, shared/mxdatagenerator, cmake]
scrub: true
sdk:
  install: ["rocm[libraries,devel]==7.13.0", tox==4.30.2]
  index: ${ROCM_INDEX}
  cache: /var/cache/gfx1250-wheels
setup:
  - name: rocm
    run: |
      rocm-sdk init
      root=$(rocm-sdk path --root)
      printf 'ROCM_PATH=%s\nPATH=%s\n' "$root" "$root/bin:$root/lib/llvm/bin:$PATH" >> "$KERNELPROOF_ENV"
compiler:
  found: cat "$ROCM_PATH/share/therock/therock_manifest.json"
  expected: printenv EXPECTED_LLVM_COMMIT

steps:
  - {name: build, run: ./install.sh -c -a gfx1250-strict, cwd: projects/hipblaslt, timeout: 90m}
  - {name: layout, audit: projects/hipblaslt/build/release/Tensile/library, needs: build}
  - &gtest
    name: hipblaslt
    gtest: projects/hipblaslt/build/release/clients/hipblaslt-test
    loads: projects/hipblaslt/build/release
    filter: "*quick*:*pre_checkin*-*huge*"
    workers: 4
    total_timeout: 1h
    needs: build
  - {<<: *gtest, name: huge-memory, filter: "*huge*", workers: 1}
  - name: tensilelite # It builds its own client, so it runs even if hipBLASLt does not build.
    run: tox -e py3 -- Tensile/Tests -m common -n 4 --timeout 1200 --junitxml=reports/common.xml
    cwd: projects/hipblaslt/tensilelite
    results: reports/common.xml
    timeout: 2h

expect:
  - {when: {id: "*gsu*"}, flaky: split-K race, until: 2027-02-01}
