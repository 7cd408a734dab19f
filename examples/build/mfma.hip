// A build-only test: it is for gfx942, whatever chip the harness asks for.
// kernelproof: target gfx942
// kernelproof: require v_mfma_f32_16x16x4
typedef float float4 __attribute__((ext_vector_type(4)));

extern "C" __global__ void tile(const float *a, const float *b, float4 *d) {
  int lane = __builtin_amdgcn_workitem_id_x();
  d[lane] = __builtin_amdgcn_mfma_f32_16x16x4f32(a[lane], b[lane], d[lane], 0, 0, 0);
}
