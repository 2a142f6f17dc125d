// The depthwise causal convolution of recurrent layers.
#pragma once
#include "activation.h"
#include "states.h"

namespace trireme {
namespace {

// Takes x and a batch. The state is the last inputs, as [history][channels].
struct CausalConv {
  const float* filter;  // [taps][channels]
  const float* bias;    // [channels]
  int64_t channels, taps, dilation;
  Activation activation;
  States states;
  OPERANDS(filter, bias, channels, taps, dilation, activation, states)

  // `width` channels of one sequence, from `begin` on.
  void convolve(const Call& call, int64_t sequence, int64_t begin, int64_t width) const {
    const Batch& b = *call.batch;
    const int64_t history = (taps - 1) * dilation, first = b.query_starts[sequence];
    const size_t bytes = width * sizeof(float);
    // A copy, as saving a state may overwrite the one that the sequence started from.
    float* const past = static_cast<float*>(scratch(Scratch::sums, history * bytes));
    const float* const state = states.before(b, sequence);
    for (int64_t row = 0; row < history; ++row)
      state ? std::memcpy(past + row * width, state + row * channels + begin, bytes) : std::memset(past + row * width, 0, bytes);
    const auto input = [&](int64_t token) {
      return token >= first ? call.inputs[0] + token * channels + begin : past + (token - first + history) * width;
    };

    for (int64_t token = first; token < b.query_starts[sequence + 1]; ++token) {
      float* const y = call.output + token * channels + begin;
      for (int64_t i = 0; i < width; i += LANES) {
        const int64_t left = width - i;
        Vec sum = load(bias + begin + i, left);
        for (int64_t tap = 0; tap < taps; ++tap) {
          const Vec weight = load(filter + tap * channels + begin + i, left);
          sum = fma(load(input(token - history + tap * dilation) + i, left), weight, sum);
        }
        store(y + i, activate(activation, sum), left);
      }
      if (float* const saved = states.after(b, token))
        for (int64_t row = 0; row < history; ++row)
          std::memcpy(saved + row * channels + begin, input(token + 1 - history + row), bytes);
    }
  }

  void run(const Call& call) const {
    constexpr int64_t CHANNELS_PER_TASK = 512;
    const int64_t parts = ceil_div(channels, CHANNELS_PER_TASK);
    parallel_for(call.batch->sequences * parts, [&](int64_t task) {
      const int64_t begin = task % parts * CHANNELS_PER_TASK;
      convolve(call, task / parts, begin, least(channels - begin, CHANNELS_PER_TASK));
    });
  }
};

}  // namespace
}  // namespace trireme
