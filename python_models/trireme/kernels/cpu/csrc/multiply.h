// scale * x * factors + residual
#pragma once
#include "pool.h"
#include "simd.h"

namespace trireme {
namespace {

// Takes x, the factors and a residual. The last two may be absent.
struct Multiply {
  float scale;
  int64_t first_factor, factor_count;  // Among the columns of the factors. A count of 0 is all of them.
  OPERANDS(scale, first_factor, factor_count)

  void run(const Call& call) const;
};

void Multiply::run(const Call& call) const {
  constexpr int64_t ROWS_PER_TASK = 16;
  const float *x = call.inputs[0], *factors = call.inputs[1], *residual = call.inputs[2];
  const int64_t width = call.output_width, count = !factors ? 1 : factor_count ? factor_count : call.input_widths[1];
  const bool is_elementwise = factors && count == width;
  const int64_t run = is_elementwise ? width : width / count;
  parallel_for(ceil_div(call.rows, ROWS_PER_TASK), [&](int64_t task) {
    for (int64_t r = task * ROWS_PER_TASK; r < least(call.rows, (task + 1) * ROWS_PER_TASK); ++r) {
      const float* own = factors ? factors + r * call.input_widths[1] + first_factor : nullptr;
      for (int64_t start = 0; start < width; start += run) {
        for (int64_t i = 0; i < run; i += LANES) {
          const int64_t at = r * width + start + i, left = run - i;
          Vec value = load(x + at, left) * scale;
          if (own) value *= is_elementwise ? load(own + i, left) : splat(own[start / run]);
          store(call.output + at, residual ? value + load(residual + at, left) : value, left);
        }
      }
    }
  });
}

}  // namespace
}  // namespace trireme
