// Kernels that compute each row with that row's adapter.
#pragma once
#include "linear.h"

namespace trireme {
namespace {

// Calls f(adapter, part) for each stretch of neighbouring rows that have the same adapter.
template <class F>
void for_each_stretch(const Call& call, const F& f) {
  const int32_t* adapters = call.adapters;
  for (int64_t first = 0, end = 0; first < call.rows; first = end) {
    while (end < call.rows && (!adapters || adapters[end] == adapters[first])) ++end;
    Call part = call;
    for (int i = 0; i < MOST_INPUTS; ++i)
      if (part.inputs[i]) part.inputs[i] += first * call.input_widths[i];
    part.output += first * call.output_width;
    part.rows = end - first;
    part.adapters = nullptr;
    f(adapters ? adapters[first] : 0, part);
  }
}

// Takes whatever its kernels take.
struct ByAdapter {
  const Kernel* const* kernels;  // One for each adapter.
  OPERANDS(kernels)

  void run(const Call& call) const {
    for_each_stretch(call, [&](int32_t adapter, const Call& part) {
      kernels[adapter]->run(kernels[adapter]->operands, part);
    });
  }
};

float* scratch_floats(Scratch kind, int64_t count) { return static_cast<float*>(scratch(kind, count * sizeof(float))); }

// One adapter's end of an AdaptedLinear: activation(gain * sums + up(down(x)) + bias) + residual.
// Takes x, a residual and the sums.
struct LoraDelta {
  const Kernel *down, *up;   // Both Linear, or both null.
  const float *gain, *bias;  // Either may be null.
  Activation activation;
  bool gated;  // If so there are twice as many sums as outputs, and the first half is the gate.
  OPERANDS(down, up, gain, bias, activation, gated)

  void run(const Call& call) const {
    const float *residual = call.inputs[1], *sums = call.inputs[2];
    const float* low_rank = down ? low_rank_product(call.inputs[0], call.rows) : nullptr;
    const int64_t outputs = call.output_width;
    parallel_for(call.rows, [&](int64_t row) {
      const int64_t start = row * call.input_widths[2];
      const auto adapted = [&](int64_t column, int64_t left) {
        Vec value = load(sums + start + column, left);
        if (gain) value *= load(gain + column, left);
        if (low_rank) value += load(low_rank + start + column, left);
        return bias ? value + load(bias + column, left) : value;
      };
      for (int64_t column = 0; column < outputs; column += LANES) {
        const int64_t at = row * outputs + column, left = outputs - column;
        Vec value = activate(activation, adapted(column, left));
        if (gated) value *= adapted(outputs + column, left);
        store(call.output + at, residual ? value + load(residual + at, left) : value, left);
      }
    });
  }

  const float* low_rank_product(const float* x, int64_t rows) const {
    const Linear &a = operands_of<Linear>(down), &b = operands_of<Linear>(up);
    float* narrow = scratch_floats(Scratch::low_rank, rows * a.outputs);
    float* wide = scratch_floats(Scratch::extra, rows * b.outputs);
    linear(a, x, nullptr, narrow, a.outputs, rows);
    linear(b, narrow, nullptr, wide, b.outputs, rows);
    return wide;
  }
};

// All rows share the base's product, whatever their adapters. Takes x and a residual.
struct AdaptedLinear {
  const Kernel* const* pieces;  // Linear. Their sums lie side by side.
  int64_t piece_count;
  const Kernel* const* deltas;  // LoraDelta: one for each adapter, or one for all.
  int64_t delta_count;
  OPERANDS(pieces, piece_count, deltas, delta_count)

  void run(const Call& call) const {
    int64_t width = 0;
    for (int64_t i = 0; i < piece_count; ++i) width += operands_of<Linear>(pieces[i]).outputs;
    float* sums = scratch_floats(Scratch::sums, call.rows * width);
    for (int64_t i = 0, offset = 0; i < piece_count; ++i) {
      const Linear& piece = operands_of<Linear>(pieces[i]);
      linear(piece, call.inputs[0], nullptr, sums + offset, width, call.rows);
      offset += piece.outputs;
    }
    Call with_sums = call;
    with_sums.inputs[2] = sums;
    with_sums.input_widths[2] = width;
    for_each_stretch(with_sums, [&](int32_t adapter, const Call& part) {
      operands_of<LoraDelta>(deltas[delta_count > 1 ? adapter : 0]).run(part);
    });
  }
};

}  // namespace
}  // namespace trireme
