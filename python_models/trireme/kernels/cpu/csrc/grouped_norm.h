// An RMSNorm of each group of a row's features.
#pragma once
#include "norm.h"

namespace trireme {
namespace {

// Takes x, the gate and the mean squares. The last two may be absent.
struct GroupedNorm {
  const float* weight;
  int64_t group_size;
  float eps;
  int64_t first_group;  // Among the columns of the mean squares.
  OPERANDS(weight, group_size, eps, first_group)

  void norm(const Call& call, int64_t row, int64_t group) const {
    const int64_t begin = group * group_size, at = row * call.output_width + begin;
    const float *x = call.inputs[0] + at, *gate = call.inputs[1], *given = call.inputs[2];
    const float mean_square =
        given ? given[row * call.input_widths[2] + first_group + group] : sum_of_squares(x, group_size, 0) / group_size;
    const float scale = 1.f / __builtin_sqrtf(mean_square + eps);
    for (int64_t i = 0; i < group_size; i += LANES) {
      const int64_t left = group_size - i;
      const Vec normed = load(x + i, left) * scale * load(weight + begin + i, left);
      store(call.output + at + i, gate ? normed * load(gate + at + i, left) : normed, left);
    }
  }

  void run(const Call& call) const {
    constexpr int64_t ROWS_PER_TASK = 8;
    parallel_for(ceil_div(call.rows, ROWS_PER_TASK), [&](int64_t task) {
      for (int64_t row = task * ROWS_PER_TASK; row < least(call.rows, (task + 1) * ROWS_PER_TASK); ++row)
        for (int64_t group = 0; group < call.output_width / group_size; ++group) norm(call, row, group);
    });
  }
};

// Takes x.
struct GroupMeanSquares {
  int64_t group, groups, group_size;
  OPERANDS(group, groups, group_size)

  void run(const Call& call) const {
    const int64_t width = call.input_widths[0];
    parallel_for(call.rows, [&](int64_t row) {
      std::memset(call.output + row * groups, 0, groups * sizeof(float));
      call.output[row * groups + group] = sum_of_squares(call.inputs[0] + row * width, width, 0) / group_size;
    });
  }
};

}  // namespace
}  // namespace trireme
