# What is known of each chip. docs/reference/targets.md describes the keys, and says where the facts come from.
# A fact that is left out, or given as `unknown`, is not known.

chips:
  - {name: cpu, kind: cpu, architecture: CPU}

  # AMD, without a matrix unit.
  - {name: gfx803, machine: 0x2a, kind: dgpu, architecture: GCN3, wave: 64, unit: none, shapes: {}, sparse: {}, fp8: none, mx: []}
  - {name: gfx900, machine: 0x2c, like: gfx803, architecture: GCN5, features: [xnack], pci_ids: 6860-687f, generic: gfx9-generic}
  - {name: gfx902, machine: 0x2d, like: gfx900, kind: igpu}
  - {name: gfx904, machine: 0x2e, like: gfx900}
  - {name: gfx906, machine: 0x2f, like: gfx900, features: [sramecc, xnack], pci_ids: 66a0-66af}
  - {name: gfx909, machine: 0x31, like: gfx902}
  - {name: gfx90c, machine: 0x32, like: gfx902}
  - {name: gfx1010, machine: 0x33, like: gfx900, architecture: RDNA1, wave: 32, generic: gfx10-1-generic}
  - {name: gfx1011, machine: 0x34, like: gfx1010}
  - {name: gfx1012, machine: 0x35, like: gfx1010}
  - {name: gfx1013, machine: 0x42, like: gfx1010, kind: igpu}
  - {name: gfx1030, machine: 0x36, like: gfx1010, architecture: RDNA2, features: [], generic: gfx10-3-generic}
  - {name: gfx1031, machine: 0x37, like: gfx1030}
  - {name: gfx1032, machine: 0x38, like: gfx1030}
  - {name: gfx1033, machine: 0x39, like: gfx1030, kind: igpu}
  - {name: gfx1034, machine: 0x3e, like: gfx1030}
  - {name: gfx1035, machine: 0x3d, like: gfx1033}
  - {name: gfx1036, machine: 0x45, like: gfx1033}

  # AMD, with MFMA.
  - name: gfx908
    machine: 0x30
    like: gfx906
    kind: dcgpu
    architecture: CDNA1
    generic: none
    pci_ids: 7388-7390
    unit: MFMA
    shapes:
      f32: &f32 [16x16x4, 32x32x2, 4x4x1, 16x16x1, 32x32x1]
      f16: &k16 [16x16x16, 32x32x8, 4x4x4, 16x16x4, 32x32x4]
      bf16: [16x16x8, 32x32x4, 4x4x2, 16x16x2, 32x32x2]
      i8: *k16
  - name: gfx90a
    machine: 0x3f
    like: gfx908
    main: true
    architecture: CDNA2
    shapes:
      f64: &f64 [16x16x4, 4x4x4]
      f32: *f32
      f16: *k16
      bf16: [16x16x16, 32x32x8, 4x4x4, 16x16x4, 32x32x4, 16x16x8, 4x4x2, 16x16x2, 32x32x2]
      i8: *k16
    arithmetic:
      f16: &cdna2 {products: 4, rounding: nearest, flushes: true}
      bf16: *cdna2
  - name: gfx942
    machine: 0x4c
    like: gfx90a
    main: true
    architecture: CDNA3
    generic: gfx9-4-generic
    shapes:
      f64: *f64
      f32: *f32
      tf32: [16x16x8, 32x32x4]
      f16: *k16
      bf16: *k16
      f8: &k32 [16x16x32, 32x32x16]
      i8: [16x16x32, 32x32x16, 4x4x4, 16x16x4, 32x32x4]
    sparse: {f16: *k32, bf16: *k32, f8: &k64 [16x16x64, 32x32x32], i8: *k64}
    fp8: fnuz
    arithmetic:
      tf32: {products: 4, fraction_bits: 24, rounding: down}
      f16: &cdna3 {products: 8, fraction_bits: 24, rounding: down}
      bf16: *cdna3
      f8: {products: 16, fraction_bits: 24, rounding: down}
  - {name: gfx940, machine: 0x40, like: gfx942, generic: none}
  - {name: gfx941, machine: 0x4b, like: gfx942, generic: none}
  - name: gfx950
    machine: 0x4f
    like: gfx942
    main: true
    architecture: CDNA4
    custom_kernels: true
    shapes:
      f64: *f64
      f32: *f32
      f16: &cdna4 [16x16x32, 32x32x16, 16x16x16, 32x32x8, 4x4x4, 16x16x4, 32x32x4]
      bf16: *cdna4
      f8: [16x16x128, 32x32x64, 16x16x32, 32x32x16]
      f6: &k128 [16x16x128, 32x32x64]
      f4: *k128
      i8: [16x16x64, 32x32x32, 16x16x32, 32x32x16, 4x4x4, 16x16x4, 32x32x4]
    sparse:
      f16: &sparse16 [16x16x64, 32x32x32, 16x16x32, 32x32x16]
      bf16: *sparse16
      f8: &sparse8 [16x16x128, 32x32x64, 16x16x64, 32x32x32]
      i8: *sparse8
    emulated: {tf32: bf16}
    fp8: ocp
    mx: [8, 6, 4]
    arithmetic: unknown

  # AMD, with WMMA.
  - name: gfx1100
    machine: 0x41
    like: gfx1030
    main: true
    architecture: RDNA3
    generic: gfx11-generic
    unit: WMMA
    shapes: {f16: &w16 [16x16x16], bf16: *w16, i8: *w16, i4: *w16}
  - {name: gfx1101, machine: 0x46, like: gfx1100}
  - {name: gfx1102, machine: 0x47, like: gfx1100}
  - {name: gfx1103, machine: 0x44, like: gfx1100, kind: igpu}
  - {name: gfx1150, machine: 0x43, like: gfx1103, architecture: RDNA3.5}
  - {name: gfx1151, machine: 0x4a, like: gfx1150}
  - {name: gfx1152, machine: 0x55, like: gfx1150}
  - {name: gfx1153, machine: 0x58, like: gfx1150}
  - {name: gfx1154, machine: 0x57}
  - {name: gfx1170, machine: 0x5d}
  - {name: gfx1171, machine: 0x5e}
  - {name: gfx1172, machine: 0x5c}
  - name: gfx1200
    machine: 0x48
    like: gfx1100
    architecture: RDNA4
    generic: gfx12-generic
    shapes: {f16: *w16, bf16: *w16, f8: *w16, i8: *w16, i4: [16x16x32, 16x16x16]}
    sparse: {f16: &w32 [16x16x32], bf16: *w32, f8: *w32, i8: *w32, i4: [16x16x64, 16x16x32]}
    fp8: ocp
  - {name: gfx1201, machine: 0x4e, like: gfx1200, main: true}
  - name: gfx1250
    machine: 0x49
    main: true
    kind: dcgpu
    architecture: GFX12.5
    generic: gfx12-5-generic
    ignores_features: true
    wave: 32
    unit: WMMA
    shapes: &gfx1250
      f32: [16x16x4]
      f16: *w32
      bf16: *w32
      f8: [16x16x128, 16x16x64]
      f6: &w128 [16x16x128]
      f4: [16x16x128, 32x16x128]
      i8: &w64 [16x16x64]
    sparse: {f16: *w64, bf16: *w64, f8: *w128, i8: *w128}
    emulated: {tf32: bf16}
    fp8: ocp
    mx: [8, 6, 4]
  - name: gfx1250-strict
    machine: 0xeb
    like: gfx1250
    main: true
    old_names: [gfx1250v0]
    stepping: {of: gfx1250, revision: 0, needs: HSA_DISABLE_GFX12_STRICT=0}
    generic: none
    # Compilers choose other instructions for it than for gfx1250.
    shapes: unknown
    sparse: unknown
    mx: unknown
  - {name: gfx1251, machine: 0x5a, like: gfx1250, shapes: {<<: *gfx1250, f64: [16x16x4]}}
  - {name: gfx1310, machine: 0x50}

  # NVIDIA. N stands for any multiple of 8 up to 256.
  - name: sm_70
    kind: dcgpu
    architecture: Volta
    wave: 32
    unit: mma
    shapes: {f16: [8x8x4]}
    fp8: none
    mx: []
    arithmetic: {f16: {products: 4, fraction_bits: 23, rounding: zero}}
  - name: sm_75
    like: sm_70
    kind: dgpu
    architecture: Turing
    shapes: {f16: [16x8x8, 8x8x4], i8: [8x8x16], i4: [8x8x32]}
    arithmetic: {f16: &turing {products: 8, fraction_bits: 24, rounding: zero}}
  - name: sm_80
    like: sm_70
    architecture: Ampere
    shapes: &ampere
      f64: [8x8x4]
      tf32: [16x8x8, 16x8x4]
      f16: [16x8x16, 16x8x8]
      bf16: [16x8x16, 16x8x8]
      i8: [16x8x32, 16x8x16, 8x8x16]
      i4: [16x8x64, 16x8x32, 8x8x32]
    arithmetic: {f16: *turing, bf16: *turing}
  - {name: sm_86, like: sm_80, kind: dgpu}
  - {name: sm_87, like: sm_80, kind: igpu}
  - {name: sm_88}
  - name: sm_89
    like: sm_86
    architecture: Ada
    shapes: &ada {<<: *ampere, f8: [16x8x32, 16x8x16]}
    fp8: ocp
    arithmetic: {f16: *turing, bf16: *turing, f8: {products: 16, fraction_bits: 13, rounding: zero}}
  - name: sm_90
    like: sm_80
    architecture: Hopper
    unit: wgmma and mma
    shapes:
      f64: [16x8x16, 16x8x8, 16x8x4, 8x8x4]
      tf32: [64xNx8, 16x8x8, 16x8x4]
      f16: &hopper16 [64xNx16, 16x8x16, 16x8x8]
      bf16: *hopper16
      f8: [64xNx32]
      i8: [64xNx32, 16x8x32, 16x8x16, 8x8x16]
    fp8: ocp
    arithmetic:
      f16: &hopper {products: 16, fraction_bits: 25, rounding: zero}
      bf16: *hopper
      f8: {products: 32, fraction_bits: 13, rounding: zero}
  - name: sm_100
    like: sm_90
    architecture: Blackwell
    unit: tcgen05 and mma
    shapes:
      f64: [8x8x4]
      tf32: [128xNx8, 64xNx8, 16x8x8, 16x8x4]
      f16: &blackwell16 [128xNx16, 64xNx16, 16x8x16, 16x8x8]
      bf16: *blackwell16
      f8: &blackwell8 [128xNx32, 64xNx32]
      f6: *blackwell8
      f4: [128xNx64, 128xNx32, 64xNx32]
      i8: [128xNx32, 64xNx32, 16x8x32, 16x8x16, 8x8x16]
    mx: [8, 6, 4]
    arithmetic:
      f16: *hopper
      bf16: *hopper
      f8: {products: 32, fraction_bits: 25, rounding: zero}
      f4: {products: 64, fraction_bits: 35, rounding: zero}
  - {name: sm_103, like: sm_100, shapes: unknown, arithmetic: unknown}
  - {name: sm_110, like: sm_103, kind: igpu}
  - {name: sm_120, like: sm_100, kind: dgpu, unit: mma, shapes: {<<: *ada, f6: [16x8x32], f4: [16x8x64, 16x8x32]}}
  - {name: sm_121, like: sm_120, kind: igpu}

# The machine number of each generic target. Its code runs on the chips whose rows name it.
generic:
  gfx9-generic: 0x51
  gfx9-4-generic: 0x5f
  gfx10-1-generic: 0x52
  gfx10-3-generic: 0x53
  gfx11-generic: 0x54
  gfx12-generic: 0x59
  gfx12-5-generic: 0x5b
