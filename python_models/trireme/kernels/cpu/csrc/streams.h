// Reading and writing several residual streams, which lie side by side in a token's row.
#pragma once
#include "activation.h"
#include "pool.h"

namespace trireme {
namespace {

// Takes the streams and their features' weights.
struct SumStreams {
  int64_t streams, size;
  OPERANDS(streams, size)

  void run(const Call& call) const {
    for_each_row(call.rows, [&](int64_t row) {
      for (int64_t i = 0; i < size; i += LANES) {
        const int64_t left = size - i;
        Vec sum{};
        for (int64_t stream = 0; stream < streams; ++stream) {
          const int64_t at = (row * streams + stream) * size + i;
          sum = fma(load(call.inputs[0] + at, left), load(call.inputs[1] + at, left), sum);
        }
        store(call.output + row * size + i, sum, left);
      }
    });
  }
};

// Takes x, the streams' weights and a residual. The last two may be absent.
struct SpreadOverStreams {
  int64_t streams, size;
  float scale;
  OPERANDS(streams, size, scale)

  void run(const Call& call) const {
    const float *x = call.inputs[0], *weights = call.inputs[1], *residual = call.inputs[2];
    for_each_row(call.rows, [&](int64_t row) {
      for (int64_t stream = 0; stream < streams; ++stream) {
        const Vec weight = splat(weights ? scale * weights[row * streams + stream] : scale);
        for (int64_t i = 0; i < size; i += LANES) {
          const int64_t at = (row * streams + stream) * size + i, left = size - i;
          const Vec before = residual ? load(residual + at, left) : Vec{};
          store(call.output + at, fma(load(x + row * size + i, left), weight, before), left);
        }
      }
    });
  }
};

// Takes the queries and the keys.
struct StreamGates {
  int64_t streams, size;
  float floor;
  OPERANDS(streams, size, floor)

  float gate(const float* query, const float* key) const {
    Vec sum{};
    for (int64_t i = 0; i < size; i += LANES) sum = fma(load(query + i, size - i), load(key + i, size - i), sum);
    const float score = sum_lanes(sum) / __builtin_sqrtf(size), magnitude = __builtin_fabsf(score);
    const float sign = (score > 0) - (score < 0);
    return activate(Activation::sigmoid, splat(sign * __builtin_sqrtf(magnitude < floor ? floor : magnitude)))[0];
  }

  void run(const Call& call) const {
    for_each_row(call.rows, [&](int64_t row) {
      for (int64_t i = row * streams; i < (row + 1) * streams; ++i)
        call.output[i] = gate(call.inputs[0] + i * size, call.inputs[1] + i * size);
    });
  }
};

}  // namespace
}  // namespace trireme
