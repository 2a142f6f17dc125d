// The gated delta rule.
//
// A token first recalls k @ S and then changes S, which would be two passes over the state. So the pass that changes
// it for one token also recalls for the next. That adds in the same order as a pass of its own, which a chunk's first
// token gets.
#pragma once
#include "activation.h"
#include "norm.h"
#include "state_heads.h"

namespace trireme {
namespace {

// Takes Q, K and V side by side, beta, the step and a batch.
struct DeltaRule {
  StateHeads shape;
  const float* rates;      // [heads]
  const float* step_bias;  // [heads], or [heads][key_dim] if each row decays by itself.
  bool decays_by_row;
  float beta_scale, log_decay_floor;
  States states;
  OPERANDS(shape, rates, step_bias, decays_by_row, beta_scale, log_decay_floor, states)

  // What a token does to one head, in scratch memory. Each array has a number for each row of the state.
  struct Step {
    float *query, *key, *decay;
    float* probe;  // key * decay, which recalls from the state as it is before the decay.
    float* beta;   // One number.
  };

  INLINE int64_t step_floats() const { return 4 * round_up(shape.key_dim, LANES) + LANES; }

  INLINE Step step_at(float* steps, int64_t number) const {
    const int64_t rows = round_up(shape.key_dim, LANES);
    float* const own = steps + number * step_floats();
    return {own, own + rows, own + 2 * rows, own + 3 * rows, own + 4 * rows};
  }

  INLINE Vec decay_of(Vec biased_step, int64_t head) const {
    if (log_decay_floor) return exp(log_decay_floor * activate(Activation::sigmoid, rates[head] * biased_step));
    return exp(-rates[head] * softplus(biased_step));
  }

  void prepare(const Call& call, int64_t token, int64_t head, Step step) const {
    constexpr float EPS = 1e-6f;
    const int64_t rows = shape.key_dim;
    const float *q = call.inputs[0] + token * call.input_widths[0] + shape.key_offset(head), *k = q + shape.key_width();
    const float q_scale = 1.f / __builtin_sqrtf((sum_of_squares(q, rows, 0) + EPS) * rows);
    const float k_scale = 1.f / __builtin_sqrtf(sum_of_squares(k, rows, 0) + EPS);
    const float* const raw_step = call.inputs[2] + token * call.input_widths[2];
    Vec decay = decays_by_row ? Vec{} : decay_of(splat(raw_step[head] + step_bias[head]), head);
    for (int64_t i = 0; i < rows; i += LANES) {
      const int64_t left = rows - i, at = head * rows + i;
      if (decays_by_row) decay = decay_of(load(raw_step + at, left) + load(step_bias + at, left), head);
      const Vec key = load(k + i, left) * k_scale;
      store(step.query + i, load(q + i, left) * q_scale);
      store(step.key + i, key);
      store(step.decay + i, decay);
      store(step.probe + i, key * decay);
    }
    *step.beta = beta_scale * activate(Activation::sigmoid, splat(call.inputs[1][token * shape.heads + head]))[0];
  }

  template <class Tile>
  INLINE static void recall(Tile tile, const float* probe, const float* state, Vec* recalled) {
    UNROLL for (int v = 0; v < TILE_VECTORS; ++v) recalled[v] = Vec{};
    for (int64_t i = 0; i < tile.rows; ++i, state += tile.width())
      UNROLL for (int v = 0; v < TILE_VECTORS; ++v) recalled[v] = fma(splat(probe[i]), tile.get(state, v), recalled[v]);
  }

  // `recalled` comes in as this token's, and goes out as that of the token with `next_probe`.
  template <bool PREFETCH, class Tile>
  INLINE static void advance(Tile tile, Step step, const float* next_probe, const float* value, const float* from,
                             float* to, Vec* recalled, float* output) {
    Vec delta[TILE_VECTORS], y[TILE_VECTORS] = {}, next_recalled[TILE_VECTORS] = {};
    UNROLL for (int v = 0; v < TILE_VECTORS; ++v) delta[v] = (tile.get(value, v) - recalled[v]) * *step.beta;
    for (int64_t i = 0; i < tile.rows; ++i, from += tile.width(), to += tile.width()) {
      if (PREFETCH) tile.prefetch_next(from);
      const Vec query = splat(step.query[i]), key = splat(step.key[i]);
      const Vec decay = splat(step.decay[i]), probe = splat(next_probe[i]);
      UNROLL for (int v = 0; v < TILE_VECTORS; ++v) {
        const Vec next = fma(key, delta[v], tile.get(from, v) * decay);
        tile.put(to, v, next);
        y[v] = fma(query, next, y[v]);
        next_recalled[v] = fma(probe, next, next_recalled[v]);
      }
    }
    UNROLL for (int v = 0; v < TILE_VECTORS; ++v) {
      tile.put(output, v, y[v]);
      recalled[v] = next_recalled[v];
    }
  }

  void run_head(const Call& call, int64_t sequence, int64_t head) const {
    const Batch& b = *call.batch;
    const int64_t first = b.query_starts[sequence], count = b.query_starts[sequence + 1] - first;
    float* const steps = static_cast<float*>(scratch(Scratch::rows, count * step_floats() * sizeof(float)));
    for (int64_t i = 0; i < count; ++i) prepare(call, first + i, head, step_at(steps, i));
    shape.for_each_tile(head, [&](auto tile) {
      const int64_t column = head * shape.value_dim + tile.column;
      Vec recalled[TILE_VECTORS] = {};
      states.carry(b, sequence, tile.offset, tile.floats(), [&](int64_t token, const float* from, float* to) {
        const Step step = step_at(steps, token - first);
        const float* const next_probe = step_at(steps, least(token + 1 - first, count - 1)).probe;
        const float* const value = call.inputs[0] + token * call.input_widths[0] + 2 * shape.key_width() + column;
        float* const output = call.output + token * shape.value_width() + column;
        if (token > first) return advance<false>(tile, step, next_probe, value, from, to, recalled, output);
        recall(tile, step.probe, from, recalled);
        advance<true>(tile, step, next_probe, value, from, to, recalled, output);
      });
    });
  }

  void run(const Call& call) const {
    const int64_t heads = shape.heads;
    parallel_for(call.batch->sequences * heads, [&](int64_t task) { run_head(call, task / heads, task % heads); });
  }
};

}  // namespace
}  // namespace trireme
