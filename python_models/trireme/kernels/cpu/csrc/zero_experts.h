// The experts that return their input.
#pragma once
#include "pool.h"
#include "simd.h"

namespace trireme {
namespace {

// Takes x and the routing.
struct ZeroExperts {
  int64_t first;
  OPERANDS(first)

  void run(const Call& call) const {
    const int64_t width = call.output_width, top_k = call.input_widths[1] / 2;
    parallel_for(call.rows, [&](int64_t row) {
      const float *chosen = call.inputs[1] + row * 2 * top_k, *weights = chosen + top_k;
      float weight = 0;
      for (int64_t slot = 0; slot < top_k; ++slot)
        if (chosen[slot] >= first) weight += weights[slot];
      for (int64_t i = 0; i < width; i += LANES)
        store(call.output + row * width + i, load(call.inputs[0] + row * width + i, width - i) * weight, width - i);
    });
  }
};

}  // namespace
}  // namespace trireme
