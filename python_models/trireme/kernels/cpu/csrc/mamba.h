// Mamba's causal convolution and selective scan. Both take a sequence's tokens one by one and keep
// their state in float32, so a prompt gives the same bits in any chunks.
#pragma once
#include "activation.h"
#include "pool.h"

namespace trireme {
namespace {

// log(1 + e^x), with log(1 + t) as the series of 2 atanh(t / (2 + t)).
INLINE Vec softplus(Vec x) {
  const Vec t = exp(-maximum(x, -x)), s = t / (2.f + t);
  Vec sum = splat(1.f / 15);
  UNROLL for (int n = 13; n > 0; n -= 2) sum = fma(sum, s * s, splat(1.f / n));
  return maximum(x, Vec{}) + 2.f * s * sum;
}

// Calls f(state, channel, token) for every vector of channels and every token, in the tokens' order.
// `state` is the first of `rows` rows, which start from zero with a new sequence.
template <class F>
INLINE void for_each_token(const Mixer& m, const Batch& b, int64_t first_row, int64_t rows, const F& f) {
  constexpr int64_t CHANNELS_PER_TASK = 128;
  const int64_t parts = ceil_div(m.channels, CHANNELS_PER_TASK), width = round_up(m.channels, CHUNK);
  parallel_for(b.sequences * parts, [&](int64_t task) {
    const int64_t sequence = task / parts, begin = task % parts * CHANNELS_PER_TASK;
    const int64_t end = least(width, begin + CHANNELS_PER_TASK);
    const int32_t first = b.query_starts[sequence], last = b.query_starts[sequence + 1];
    float* state = m.data + b.block_tables[sequence * b.table_width] * m.block_stride + first_row * width;
    if (b.lengths[sequence] == last - first)
      for (int64_t row = 0; row < rows; ++row) std::memset(state + row * width + begin, 0, (end - begin) * 4);
    for (int64_t token = first; token < last; ++token)
      for (int64_t channel = begin; channel < end; channel += LANES) f(state + channel, channel, token);
  });
}

void convolve(const Mixer& m, const Batch& b, const float* x, float* y) {
  const int64_t width = round_up(m.channels, CHUNK);
  for_each_token(m, b, 0, m.taps - 1, [&](float* past, int64_t channel, int64_t token) {
    const int64_t at = token * m.channels + channel, left = m.channels - channel;
    const float* filter = m.weights + channel;
    Vec input = load(x + at, left);
    Vec sum = fma(input, load(filter + (m.taps - 1) * width), load(filter + m.taps * width));
    for (int64_t tap = m.taps - 2; tap >= 0; --tap) {
      const Vec older = load(past + tap * width);
      store(past + tap * width, input);
      sum = fma(older, load(filter + tap * width), sum);
      input = older;
    }
    store(y + at, activate(Activation::silu, sum), left);
  });
}

void scan(const Mixer& m, const Batch& b, const float* x, const float* step, const float* selection,
          int64_t selection_width, const float* gate, float* y) {
  const int64_t width = round_up(m.channels, CHUNK);
  for_each_token(m, b, m.taps - 1, m.states, [&](float* state, int64_t channel, int64_t token) {
    const int64_t at = token * m.channels + channel, left = m.channels - channel;
    const float *D = m.weights + (m.taps + 1) * width + channel, *A = D + width;
    const float *C = selection + (token + 1) * selection_width - m.states, *B = C - m.states;
    const Vec input = load(x + at, left), dt = softplus(load(step + at, left));
    Vec sum = input * load(D);
    for (int64_t n = 0; n < m.states; ++n) {
      const Vec next = fma(exp(dt * load(A + n * width)), load(state + n * width), dt * input * B[n]);
      store(state + n * width, next);
      sum = fma(next, splat(C[n]), sum);
    }
    store(y + at, sum * load(gate + at, left), left);
  });
}

}  // namespace
}  // namespace trireme
