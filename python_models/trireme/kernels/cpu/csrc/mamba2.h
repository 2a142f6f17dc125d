// Mamba-2's scan.
#pragma once
#include "activation.h"
#include "state_heads.h"

namespace trireme {
namespace {

// Takes x, B and C side by side, the step, the gate, which may be absent, and a batch.
struct Mamba2Scan {
  StateHeads shape;
  const float *a, *d, *step_bias;  // [heads]
  float least_step, most_step;
  States states;
  OPERANDS(shape, a, d, step_bias, least_step, most_step, states)

  // What a token does to one head.
  struct Step {
    float dt, decay;
  };

  Step step_of(const Call& call, int64_t token, int64_t head) const {
    const float soft = softplus(splat(call.inputs[1][token * shape.heads + head] + step_bias[head]))[0];
    const float dt = soft < least_step ? least_step : soft > most_step ? most_step : soft;
    return {dt, exp(splat(dt * a[head]))[0]};
  }

  template <bool PREFETCH, class Tile>
  INLINE void advance(const Call& call, int64_t token, int64_t head, Tile tile, Step step, const float* from, float* to) const {
    const int64_t column = head * shape.value_dim + tile.column, at = token * shape.value_width() + column;
    const float* const row = call.inputs[0] + token * call.input_widths[0];
    const float *B = row + shape.value_width() + shape.key_offset(head), *C = B + shape.key_width();
    Vec written[TILE_VECTORS], y[TILE_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; ++v) {
      const Vec x = tile.get(row + column, v);
      written[v] = x * step.dt;
      y[v] = x * d[head];
    }
    for (int64_t n = 0; n < tile.rows; ++n, from += tile.width(), to += tile.width()) {
      if (PREFETCH) tile.prefetch_next(from);
      const Vec key = splat(B[n]), query = splat(C[n]);
      UNROLL for (int v = 0; v < TILE_VECTORS; ++v) {
        const Vec next = fma(key, written[v], tile.get(from, v) * step.decay);
        tile.put(to, v, next);
        y[v] = fma(query, next, y[v]);
      }
    }
    const float* const gate = call.inputs[2];
    UNROLL for (int v = 0; v < TILE_VECTORS; ++v) tile.put(call.output + at, v, gate ? y[v] * tile.get(gate + at, v) : y[v]);
  }

  void run(const Call& call) const {
    const Batch& b = *call.batch;
    parallel_for(b.sequences * shape.heads, [&](int64_t task) {
      const int64_t sequence = task / shape.heads, head = task % shape.heads;
      const int64_t first = b.query_starts[sequence], count = b.query_starts[sequence + 1] - first;
      Step* const steps = static_cast<Step*>(scratch(Scratch::rows, count * sizeof(Step)));
      for (int64_t i = 0; i < count; ++i) steps[i] = step_of(call, first + i, head);
      shape.for_each_tile(head, [&](auto tile) {
        states.carry(b, sequence, tile.offset, tile.floats(), [&](int64_t token, const float* from, float* to) {
          token == first ? advance<true>(call, token, head, tile, steps[0], from, to)
                         : advance<false>(call, token, head, tile, steps[token - first], from, to);
        });
      });
    });
  }
};

}  // namespace
}  // namespace trireme
