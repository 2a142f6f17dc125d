// The softmax of one span of keys, and merging it with those of other spans.
#pragma once
#include "simd.h"

namespace trireme {
namespace {

constexpr int SPAN = 4 * BLOCK;

// A softmax over some keys: their values' weighted sum, then the highest score and the weights' sum.
struct Partial {
  static int64_t floats(int64_t width) { return width + CHUNK; }
  float* values;
  int64_t width;
  float& highest() const { return values[width]; }
  float& total() const { return values[width + 1]; }
};

INLINE void cap_and_bias(float* scores, int32_t count, float softcap, const float* bias) {
  for (int32_t t = 0; t < count; t += LANES) {
    Vec score = load(scores + t);
    if (softcap) score = softcap * (1.f - 2.f / (exp(score * (2.f / softcap)) + 1.f));  // tanh
    if (bias) score += load(bias + t, count - t);
    store(scores + t, score);
  }
}

// Sets the scores outside [from, to) to minus infinity, and returns the highest in each lane.
INLINE Vec mask_scores(float* scores, int32_t from, int32_t to, int32_t count) {
  Vec highest = splat(-INF);
  if (from <= 0 && to >= SPAN) {
    UNROLL for (int32_t t = 0; t < SPAN; t += LANES) highest = maximum(highest, load(scores + t));
    return highest;
  }
  for (int32_t t = 0; t < count; t += LANES) {
    const Vec score = (lane_numbers() >= from - t) & (lane_numbers() < to - t) ? load(scores + t) : splat(-INF);
    store(scores + t, score);
    highest = maximum(highest, score);
  }
  return highest;
}

// Turns `count` scores into weights, and returns their sum in each lane.
INLINE Vec weigh(const float* scores, float highest, int32_t count, float* weights) {
  Vec total{};
  for (int32_t t = 0; t < count; t += LANES) {
    const Vec weight = exp(load(scores + t) - highest);
    store(weights + t, weight);
    total += weight;
  }
  return total;
}

#if defined(__AVX512BF16__)
// e^x to one part in 10^4, which is far less than rounding to bfloat16 adds. Exactly 1 at 0, and 0 at minus infinity.
INLINE Vec coarse_exp(Vec x) {
  const Vec power = x * 1.44269504f, fraction = _mm512_maskz_reduce_ps(0xffff, power, _MM_FROUND_FLOOR);
  Vec sum = splat(0.07706704f);
  constexpr float TERMS[] = {0.22764499f, 0.69511679f, 1.f};  // Of a polynomial that is near 2^fraction.
  UNROLL for (float term : TERMS) sum = fma(sum, fraction, splat(term));
  const __mmask16 is_normal = _mm512_cmp_ps_mask(power, splat(-126.f), _CMP_NLT_UQ);  // Subnormals are slow.
  return _mm512_maskz_scalef_ps(is_normal, sum, power);
}

// The sum is of the rounded weights, so that they still add up to 1 in the end.
INLINE Vec weigh(const float* scores, float highest, int32_t count, BFloat16* weights) {
  const __m512bh ones = (__m512bh)(Bits{} + 0x3f803f80);
  Vec total{};
  for (int32_t t = 0; t < count; t += 2 * LANES) {
    const Vec first = coarse_exp(load(scores + t) - highest), second = coarse_exp(load(scores + t + LANES) - highest);
    const __m512bh rounded = _mm512_cvtne2ps_pbh(second, first);
    std::memcpy(static_cast<void*>(weights + t), &rounded, sizeof rounded);
    total = _mm512_dpbf16_ps(total, rounded, ones);
  }
  return total;
}
#endif

// Merges the partials of up to LANES queries, which lie end to end. Lane r of the factors is query r's.
struct Merger {
  float *into, *next;
  int64_t width;
  Vec highest{}, keep{}, add{};

  Partial own(float* all, int r) const { return {all + r * Partial::floats(width), width}; }

  Merger(float* into, float* next, int queries, int64_t width) : into(into), next(next), width(width) {
    Vec so_far{}, of_next{};
    for (int r = 0; r < queries; ++r) {
      so_far = lane_numbers() == r ? splat(own(into, r).highest()) : so_far;
      of_next = lane_numbers() == r ? splat(own(next, r).highest()) : of_next;
    }
    highest = maximum(so_far, of_next);
    keep = exp(so_far - highest);
    add = exp(of_next - highest);
  }

  INLINE void merge(int r) const {
    const Partial a = own(into, r), b = own(next, r);
    for (int64_t d = 0; d < width; d += LANES)
      store(a.values + d, fma(load(b.values + d), splat(add[r]), load(a.values + d) * keep[r]));
    a.total() = a.total() * keep[r] + b.total() * add[r];
    a.highest() = highest[r];
  }

  INLINE void replace(int r) const { std::memmove(own(into, r).values, own(next, r).values, (width + 2) * sizeof(float)); }
};

}  // namespace
}  // namespace trireme
