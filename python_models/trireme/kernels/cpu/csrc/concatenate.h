// Two activations, side by side.
#pragma once
#include "pool.h"
#include "simd.h"

namespace trireme {
namespace {

// Takes the left one and the right one.
struct Concatenate {
  int64_t width;
  OPERANDS(width)

  void run(const Call& call) const {
    const int64_t left = call.input_widths[0], right = width - left;
    parallel_for(call.rows, [&](int64_t row) {
      std::memcpy(call.output + row * width, call.inputs[0] + row * left, left * sizeof(float));
      std::memcpy(call.output + row * width + left, call.inputs[1] + row * right, right * sizeof(float));
    });
  }
};

}  // namespace
}  // namespace trireme
