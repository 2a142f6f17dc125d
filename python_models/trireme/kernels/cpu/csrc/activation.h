// Activation functions, applied to a matrix product's sums before they are stored.
#pragma once
#include "simd.h"

namespace trireme {
namespace {

// The normal distribution's CDF, by Abramowitz and Stegun's formula 7.1.26 (error below 1.5e-7).
INLINE Vec normal_cdf(Vec x) {
  const Vec z = maximum(x, -x) * 0.70710678f, t = 1.f / fma(z, splat(0.3275911f), splat(1.f));
  constexpr float TERMS[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  Vec sum = splat(1.061405429f);
  UNROLL for (float term : TERMS) sum = fma(sum, t, splat(term));
  const Vec tail = 0.5f * sum * t * exp(-z * z);
  return x < 0.f ? tail : 1.f - tail;
}

// log(1 + e^x), with log(1 + t) as the series of 2 atanh(t / (2 + t)).
INLINE Vec softplus(Vec x) {
  const Vec t = exp(-maximum(x, -x)), s = t / (2.f + t);
  Vec sum = splat(1.f / 15);
  UNROLL for (int n = 13; n > 0; n -= 2) sum = fma(sum, s * s, splat(1.f / n));
  return maximum(x, Vec{}) + 2.f * s * sum;
}

INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::silu:
      return x / (1.f + exp(-x));
    case Activation::gelu:
      return x * normal_cdf(x);
    case Activation::gelu_tanh:  // (1 + tanh(u)) / 2 is the logistic function of 2u.
      return x / (1.f + exp(-1.59576912f * fma(0.044715f * x * x, x, x)));
    case Activation::relu:
      return x < 0.f ? Vec{} : x;
    case Activation::relu2:
      return x < 0.f ? Vec{} : x * x;
    case Activation::sigmoid:
      return 1.f / (1.f + exp(-x));
    case Activation::softplus:
      return softplus(x);
    default:
      return x;
  }
}

// Activates `count` vectors that lie `stride` apart. The commonest functions get a loop without branches, in which the
// processor works on several vectors at once.
INLINE void activate_all(Activation activation, Vec* x, int64_t count, int64_t stride) {
  const auto all = [&](Activation known) __attribute__((always_inline)) {
    for (int64_t i = 0; i < count; ++i) x[i * stride] = activate(known, x[i * stride]);
  };
  if (activation == Activation::silu) return all(Activation::silu);
  if (activation == Activation::gelu_tanh) return all(Activation::gelu_tanh);
  if (activation != Activation::none) all(activation);
}

}  // namespace
}  // namespace trireme
