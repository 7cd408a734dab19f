extern "C" __global__ void axpy(int n, float alpha, const float *x, float *y) {
  int i = __builtin_amdgcn_workgroup_id_x() * 64 + __builtin_amdgcn_workitem_id_x();
  if (i < n) y[i] += alpha * x[i];
}
