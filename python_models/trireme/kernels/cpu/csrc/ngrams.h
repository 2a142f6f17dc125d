// The embedding of hashed n-grams. kernels/ngrams.py has the rules.
#pragma once
#include "pool.h"
#include "rows.h"

namespace trireme {
namespace {

// Takes the context.
struct NGramEmbedding {
  const void* values;           // [rows][width]
  const float *levels, *scales;  // Null unless the values are codes.
  int64_t group_size;
  Dtype dtype;
  int64_t rows, width, first_row;
  const int64_t *multipliers, *sizes, *offsets;
  int64_t heads, separator;
  OPERANDS(values, levels, scales, group_size, dtype, rows, width, first_row, multipliers, sizes, offsets, heads,
           separator)

  void look_up(int64_t row, float* y) const {
    if (row < 0 || row >= rows) {
      std::memset(y, 0, width * sizeof(float));
    } else if (levels) {
      const uint8_t* codes = static_cast<const uint8_t*>(values) + row * width;
      const float* own_scales = scales + row * ceil_div(width, group_size);
      for (int64_t d = 0; d < width; ++d) y[d] = levels[codes[d]] * own_scales[d / group_size];
    } else {
      with_dtype(dtype, [&](auto t) { widen_row(static_cast<const decltype(t)*>(values) + row * width, width, y); });
    }
  }

  void run(const Call& call) const {
    const int64_t n = call.input_widths[0], heads_per_length = heads / (n - 1);
    parallel_for(call.rows, [&](int64_t token) {
      const float* context = call.inputs[0] + token * n;
      // Unsigned, so that an overflow wraps around as it does in torch.
      uint64_t hash = uint64_t(int64_t(context[0]) + separator) * multipliers[0];
      bool reached = true;
      for (int64_t back = 1; back < n; ++back) {
        reached = reached && context[back] != 0;
        hash ^= uint64_t(int64_t(reached ? context[back] : 0) + separator) * multipliers[back];
        for (int64_t head = (back - 1) * heads_per_length; head < back * heads_per_length; ++head) {
          const int64_t remainder = int64_t(hash) % sizes[head];
          const int64_t row = offsets[head] + (remainder < 0 ? remainder + sizes[head] : remainder);
          look_up(row - first_row, call.output + (token * heads + head) * width);
        }
      }
    });
  }
};

}  // namespace
}  // namespace trireme
