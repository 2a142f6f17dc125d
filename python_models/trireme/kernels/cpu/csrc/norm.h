// RMSNorm and LayerNorm.
#pragma once
#include "pool.h"
#include "simd.h"

namespace trireme {
namespace {

// Takes x and a residual, which is added after the norm.
struct Norm {
  const float* weight;
  const float* bias;  // Or null.
  int64_t size;
  float eps;
  bool centered;  // LayerNorm if so, else RMSNorm.
  OPERANDS(weight, bias, size, eps, centered)

  void run(const Call& call) const;
};

INLINE float sum_of_squares(const float* x, int64_t size, float mean) {
  Vec squares{};
  for (int64_t i = 0; i < size; i += LANES) {
    const int32_t left = size - i;
    const Vec offset = lane_numbers() < left ? load(x + i, left) - mean : Vec{};
    squares = fma(offset, offset, squares);
  }
  return sum_lanes(squares);
}

INLINE void normalize_row(const Norm& n, const float* x, float mean, float variance, const float* residual, float* y) {
  const float scale = 1.f / __builtin_sqrtf(variance + n.eps);
  for (int64_t i = 0; i < n.size; i += LANES) {
    const int64_t left = n.size - i;
    Vec value = (load(x + i, left) - mean) * scale * load(n.weight + i, left);
    if (n.bias) value += load(n.bias + i, left);
    store(y + i, residual ? value + load(residual + i, left) : value, left);
  }
}

void norm_row(const Norm& n, const float* x, const float* residual, float* y) {
  float mean = 0;
  if (n.centered) {
    Vec sum{};
    for (int64_t i = 0; i < n.size; i += LANES) sum += load(x + i, n.size - i);
    mean = sum_lanes(sum) / n.size;
  }
  normalize_row(n, x, mean, sum_of_squares(x, n.size, mean) / n.size, residual, y);
}

void Norm::run(const Call& call) const {
  const float *x = call.inputs[0], *residual = call.inputs[1];
  for_each_row(call.rows, [&](int64_t r) {
    norm_row(*this, x + r * size, residual ? residual + r * size : nullptr, call.output + r * size);
  });
}

}  // namespace
}  // namespace trireme
