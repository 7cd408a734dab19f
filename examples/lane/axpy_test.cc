#include <gtest/gtest.h>

#include <cmath>
#include <cstdio>
#include <vector>

extern "C" void axpy(int n, float alpha, const float* x, float* y);

class Lengths : public testing::TestWithParam<int> {};

TEST_P(Lengths, AddsEveryElement) {
  std::vector<float> x(GetParam(), 2), y(GetParam(), 1);
  axpy(GetParam(), 3, x.data(), y.data());
  EXPECT_EQ(y, std::vector<float>(GetParam(), 7));
}
INSTANTIATE_TEST_SUITE_P(Axpy, Lengths, testing::Values(0, 1, 63, 64, 65));

TEST(Axpy, ZeroAlphaIgnoresNan) {
  float x = NAN, y = 1;
  axpy(1, 0, &x, &y);
  EXPECT_EQ(y, 1);
}

int main(int argc, char** argv) {
  // What a real test program gives away.
  std::puts("Device ID 0 : Example MI999X, board falcon-b0, with 512 GB memory");
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
