// Multiplies each head by a matrix of its own, with the tiles of dense.h.
#pragma once
#include "dense.h"
#include "pool.h"

namespace trireme {
namespace {

// Takes x and a residual.
struct HeadwiseLinear {
  const void* weight;  // The heads' matrices, stacked and packed as a Linear's weight is.
  Dtype dtype;
  int64_t heads, inputs, outputs;
  int64_t padded_outputs;  // From one head's first output to the next one's.
  OPERANDS(weight, dtype, heads, inputs, outputs, padded_outputs)

  // One head of R rows.
  template <int R, class W>
  void multiply_head(const Call& call, int64_t head, int64_t row) const {
    using X = typename Operand<W>::type;
    const int64_t depth = round_up(inputs, CHUNK), stride = call.input_widths[0];
    const float* x = call.inputs[0] + row * stride + head * (stride / heads);
    X* const packed = static_cast<X*>(scratch(Scratch::rows, R * depth * sizeof(X)));
    X* next = packed;
    for (int64_t chunk = 0; chunk < depth; chunk += CHUNK)
      for (int r = 0; r < R; ++r)
        for (int64_t k = chunk; k < chunk + CHUNK; k += LANES, next += LANES)
          store(next, load(x + r * stride + k, inputs - k));

    // Few rows wait on memory, which serves a core faster in several streams than in one.
    constexpr int STREAMS = least(4, ROWS / R);
    const int64_t panels = ceil_div(outputs, PANEL), apart = ceil_div(panels, STREAMS);
    for (int64_t first = 0; first < apart; ++first) {
      const W* w = static_cast<const W*>(weight) + (head * padded_outputs + first * PANEL) * depth;
      const Prefetch ahead{reinterpret_cast<const char*>(w) + 1024, LINE, 2 * PANEL * sizeof(W)};
      const int64_t count = ceil_div(panels - first, apart);
      Vec sums[2 * R * STREAMS];
      with_count<STREAMS>(count, [&](auto p) { multiply_tile<R, p.value, true>(packed, w, depth, apart, ahead, sums); });
      for (int64_t p = 0; p < count; ++p)
        for (int i = 0; i < 2 * R; ++i)
          put(call, head, row + i / 2, (first + p * apart) * PANEL + i % 2 * LANES, sums[2 * R * p + i]);
    }
  }

  void put(const Call& call, int64_t head, int64_t row, int64_t column, Vec value) const {
    const int64_t at = row * call.output_width + head * outputs + column, left = outputs - column;
    store(call.output + at, call.inputs[1] ? value + load(call.inputs[1] + at, left) : value, left);
  }

  void run(const Call& call) const {
    const int64_t tiles = ceil_div(call.rows, ROWS);
    parallel_for(heads * tiles, [&](int64_t task) {
      const int64_t head = task / tiles, row = task % tiles * ROWS;
      with_dtype(dtype, [&](auto w) {
        with_count<ROWS>(call.rows - row, [&](auto r) { multiply_head<r.value, decltype(w)>(call, head, row); });
      });
    });
  }
};

}  // namespace
}  // namespace trireme
