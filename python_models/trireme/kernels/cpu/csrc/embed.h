// Reads rows back out of a matrix's panels, so that a tied head and embedding are stored once.
#pragma once
#include "quantized.h"

namespace trireme {
namespace {

template <class W>
void dense_row(const Linear& m, int64_t id, float* y) {
  constexpr int STEP = __is_same(W, BFloat16) ? 2 : 1;
  const W* w = static_cast<const W*>(m.weight) + id / PANEL * round_up(m.inputs, CHUNK) * PANEL + id % PANEL * STEP;
  for (int64_t first = 0; first < m.inputs; first += LANES) {
    W values[LANES];
    for (int k = 0; k < LANES; ++k) values[k] = w[(first + k - k % STEP) * PANEL + k % STEP];
    store(y + first, load(values), m.inputs - first);
  }
}

void quantized_row(const Linear& m, int64_t id, float* y) {
  const Widened format{m};
  const float* weights = format.widen_panel(id / PANEL) + id % PANEL;
  for (int64_t k = 0; k < format.depth; ++k)
    if (const int64_t column = format.q.columns ? format.q.columns[k] : k; column < m.inputs)
      y[column] = weights[k * PANEL];
}

void embed(const Linear& m, const int64_t* ids, float* y, int64_t rows) {
  parallel_for(rows, [&](int64_t r) {
    if (m.quantization.bits) return quantized_row(m, ids[r], y + r * m.inputs);
    with_dtype(m.dtype, [&](auto w) { dense_row<decltype(w)>(m, ids[r], y + r * m.inputs); });
  });
}

}  // namespace
}  // namespace trireme
