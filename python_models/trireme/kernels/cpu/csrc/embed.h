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

// Takes token ids, as int64, in place of an activation.
struct Embedding {
  const Kernel* const* tables;  // Linear: one for each adapter, or one for all.
  int64_t table_count;
  OPERANDS(tables, table_count)

  void run(const Call& call) const {
    const int64_t* ids = reinterpret_cast<const int64_t*>(call.inputs[0]);
    parallel_for(call.rows, [&](int64_t row) {
      const Linear& table = operands_of<Linear>(tables[table_count > 1 && call.adapters ? call.adapters[row] : 0]);
      float* y = call.output + row * call.output_width;
      if (table.quantization.bits) return quantized_row(table, ids[row], y);
      with_dtype(table.dtype, [&](auto w) { dense_row<decltype(w)>(table, ids[row], y); });
    });
  }
};

}  // namespace
}  // namespace trireme
