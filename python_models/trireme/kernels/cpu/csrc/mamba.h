// Mamba's selective scan.
#pragma once
#include "activation.h"
#include "states.h"

namespace trireme {
namespace {

// Takes x, the step, the selection, the gate and a batch. Each row of the selection ends with B and C.
// The state is in parts of some channels each, and a part is [state_size][its channels].
struct SelectiveScan {
  const float* a;  // [state_size][channels]
  const float* d;  // [channels]
  int64_t channels, state_size;
  States states;
  OPERANDS(a, d, channels, state_size, states)

  // `width` channels of one sequence, from `begin` on.
  void scan(const Call& call, int64_t sequence, int64_t begin, int64_t width) const {
    const float *x = call.inputs[0], *step = call.inputs[1], *selection = call.inputs[2], *gate = call.inputs[3];
    const auto advance = [&](int64_t token, const float* from, float* to) {
      const float *C = selection + (token + 1) * call.input_widths[2] - state_size, *B = C - state_size;
      for (int64_t i = 0; i < width; i += LANES) {
        const int64_t channel = begin + i, at = token * channels + channel, left = width - i;
        const Vec input = load(x + at, left), dt = softplus(load(step + at, left));
        Vec sum = input * load(d + channel, left);
        for (int64_t n = 0; n < state_size; ++n) {
          const Vec decay = exp(dt * load(a + n * channels + channel, left));
          const Vec next = fma(decay, load(from + n * width + i, left), dt * input * B[n]);
          store(to + n * width + i, next, left);
          sum = fma(next, splat(C[n]), sum);
        }
        store(call.output + at, sum * load(gate + at, left), left);
      }
    };
    states.carry(*call.batch, sequence, begin * state_size, width * state_size, advance);
  }

  void run(const Call& call) const {
    constexpr int64_t CHANNELS_PER_TASK = 128;
    const int64_t parts = ceil_div(channels, CHANNELS_PER_TASK);
    parallel_for(call.batch->sequences * parts, [&](int64_t task) {
      const int64_t begin = task % parts * CHANNELS_PER_TASK;
      scan(call, task / parts, begin, least(channels - begin, CHANNELS_PER_TASK));
    });
  }
};

}  // namespace
}  // namespace trireme
