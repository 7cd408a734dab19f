#include <cstdlib>

extern "C" void axpy(int n, float alpha, const float* x, float* y) {
  // AXPY_SPLIT deals the elements out among that many passes.
  const char* setting = std::getenv("AXPY_SPLIT");
  int split = setting ? std::atoi(setting) : 1;
  for (int first = 0; first < split; ++first)
    for (int i = first; i < n; i += split) y[i] += alpha * x[i];
}
