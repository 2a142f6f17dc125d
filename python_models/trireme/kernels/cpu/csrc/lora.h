// Matrices that differ by each row's adapter.
#pragma once
#include <optional>
#include <vector>

#include "pool.h"
#include "variant.h"

namespace trireme {

// What one adapter makes of a matrix's sums: see Change in interface.py.
struct Change {
  std::optional<Linear> down, up;
  Finish finish;
};

// The pieces' sums lie side by side. All rows share them, whatever their adapters.
struct Composite {
  std::vector<Linear> pieces;
  std::vector<Change> changes;
};

struct Rows {
  int64_t count;
  const int32_t* adapters;  // Or null, if all are 0.

  // Calls f(adapter, first, count) for each stretch of rows with one adapter.
  template <class F>
  void each_stretch(const F& f) const {
    for (int64_t first = 0, end = 0; first < count; first = end) {
      while (end < count && (!adapters || adapters[end] == adapters[first])) ++end;
      f(adapters ? adapters[first] : 0, first, end - first);
    }
  }
};

inline float* floats(Scratch kind, int64_t count) { return static_cast<float*>(scratch(kind, count * sizeof(float))); }

inline void composite_linear(const Variant& v, const Composite& m, const float* x, const float* residual, float* y,
                             Rows rows) {
  int64_t width = 0, offset = 0;
  for (const Linear& piece : m.pieces) width += piece.outputs;
  float* sums = floats(Scratch::sums, rows.count * width);
  for (Linear piece : m.pieces) {
    piece.stride = width;
    v.linear(piece, x, nullptr, sums + offset, rows.count);
    offset += piece.outputs;
  }
  rows.each_stretch([&](int32_t adapter, int64_t first, int64_t count) {
    const Change& change = m.changes[m.changes.size() > 1 ? adapter : 0];
    const float* inputs = x + first * m.pieces[0].inputs;
    float* extra = nullptr;
    if (change.down) {
      float* narrow = floats(Scratch::low_rank, count * change.down->outputs);
      extra = floats(Scratch::extra, count * width);
      v.linear(*change.down, inputs, nullptr, narrow, count);
      v.linear(*change.up, narrow, nullptr, extra, count);
    }
    const int64_t at = first * change.finish.outputs;
    v.finish(change.finish, sums + first * width, extra, residual ? residual + at : nullptr, y + at, count);
  });
}

}  // namespace trireme
