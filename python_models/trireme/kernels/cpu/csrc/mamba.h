// Mamba's causal convolution and selective scan. Both take a sequence's tokens one by one and keep
// their state in float32, so a prompt gives the same bits in any chunks.
#pragma once
#include "activation.h"
#include "pool.h"

namespace trireme {
namespace {

// A recurrent state for each block: [rows][channels] floats.
struct States {
  float* states;
  int64_t block_stride;  // In floats.
  int64_t channels;
  OPERANDS(states, block_stride, channels)

  // Calls f(state, channel, token) for every vector of channels and every token, in the tokens' order.
  // `state` points into the first of the sequence's `rows` rows, which start from zero if it is new.
  template <class F>
  INLINE void for_each_token(const Batch& b, int64_t rows, const F& f) const {
    constexpr int64_t CHANNELS_PER_TASK = 128;
    const int64_t parts = ceil_div(channels, CHANNELS_PER_TASK);
    parallel_for(b.sequences * parts, [&](int64_t task) {
      const int64_t sequence = task / parts, begin = task % parts * CHANNELS_PER_TASK;
      const int64_t end = least(channels, begin + CHANNELS_PER_TASK);
      const int32_t first = b.query_starts[sequence], last = b.query_starts[sequence + 1];
      float* state = states + b.block_tables[sequence * b.table_width] * block_stride;
      if (b.lengths[sequence] == last - first)
        for (int64_t row = 0; row < rows; ++row) std::memset(state + row * channels + begin, 0, (end - begin) * 4);
      for (int64_t token = first; token < last; ++token)
        for (int64_t channel = begin; channel < end; channel += LANES) f(state + channel, channel, token);
    });
  }
};

// Takes x and a batch. The state is the last taps - 1 inputs.
struct CausalConv {
  const float* filter;  // [taps][channels]
  const float* bias;    // [channels]
  int64_t taps;
  States states;
  OPERANDS(filter, bias, taps, states)

  void run(const Call& call) const {
    const int64_t channels = states.channels;
    states.for_each_token(*call.batch, taps - 1, [&](float* past, int64_t channel, int64_t token) {
      const int64_t at = token * channels + channel, left = channels - channel;
      Vec input = load(call.inputs[0] + at, left);
      Vec sum = fma(input, load(filter + (taps - 1) * channels + channel, left), load(bias + channel, left));
      for (int64_t tap = taps - 2; tap >= 0; --tap) {
        const Vec older = load(past + tap * channels, left);
        store(past + tap * channels, input, left);
        sum = fma(older, load(filter + tap * channels + channel, left), sum);
        input = older;
      }
      store(call.output + at, activate(Activation::silu, sum), left);
    });
  }
};

// Takes x, the step, the selection, the gate and a batch. Each row of the selection ends with B and C.
struct SelectiveScan {
  const float* a;  // [state_size][channels]
  const float* d;  // [channels]
  int64_t state_size;
  States states;
  OPERANDS(a, d, state_size, states)

  void run(const Call& call) const {
    const float *x = call.inputs[0], *step = call.inputs[1], *selection = call.inputs[2], *gate = call.inputs[3];
    const int64_t channels = states.channels;
    states.for_each_token(*call.batch, state_size, [&](float* state, int64_t channel, int64_t token) {
      const int64_t at = token * channels + channel, left = channels - channel;
      const float *C = selection + (token + 1) * call.input_widths[2] - state_size, *B = C - state_size;
      const Vec input = load(x + at, left), dt = softplus(load(step + at, left));
      Vec sum = input * load(d + channel, left);
      for (int64_t n = 0; n < state_size; ++n) {
        const Vec decay = exp(dt * load(a + n * channels + channel, left));
        const Vec next = fma(decay, load(state + n * channels, left), dt * input * B[n]);
        store(state + n * channels, next, left);
        sum = fma(next, splat(C[n]), sum);
      }
      store(call.output + at, sum * load(gate + at, left), left);
    });
  }
};

}  // namespace
}  // namespace trireme
