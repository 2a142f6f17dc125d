// Attention's two matrix products, for a few queries and one span of keys.
//
// Each prefetches what the other reads next. Scoring fetches the span's values, and summing those fetches the next
// span's keys. So memory is never idle while a sequence decodes.
#pragma once
#include "softmax.h"

namespace trireme {
namespace {

// Products in float32, of a cache whose numbers are of type T.
template <class T>
struct Widening {
  using Cached = T;
  using Operand = float;          // Of queries and weights.
  static constexpr int STEP = 1;  // How many terms of a sum one instruction takes.

  static INLINE Vec fetch(const T* from) { return load(from); }
  static INLINE Vec add(Vec sum, const float* operand, Vec cached) { return fma(splat(*operand), cached, sum); }
};

#if defined(__AVX512BF16__)
// Products of pairs of bfloat16, summed in float32. They run twice as fast.
struct Pairing {
  using Cached = BFloat16;
  using Operand = BFloat16;
  static constexpr int STEP = 2;

  static INLINE Vec fetch(const BFloat16* from) { return read<Vec>(from); }
  static INLINE Vec add(Vec sum, const BFloat16* operand, Vec cached) {
    return _mm512_dpbf16_ps(sum, (__m512bh)(Bits{} + read<uint32_t>(operand)), (__m512bh)cached);
  }
};
#endif

// Where one span of one KV head lies in the cache.
template <class T>
struct SpanBlocks {
  const T* keys[SPAN / BLOCK];       // A block's values follow its keys.
  const T* next_keys[SPAN / BLOCK];  // Only prefetched.
  int64_t head_dim, width;           // The width is that of a padded value.
};

template <int BYTES>
INLINE void prefetch_bytes(const void* from) {
  UNROLL for (int byte = 0; byte < BYTES; byte += 64) __builtin_prefetch(static_cast<const char*>(from) + byte, 0, 2);
}

// scores[r][t] = q[r] . keys[t] for N blocks side by side, from block `first` on. q is [head_dim / STEP][R][STEP].
template <class A, int R, int N>
INLINE void score_blocks(const typename A::Operand* q, const SpanBlocks<typename A::Cached>& span, int first, float* scores) {
  for (int t = 0; t < BLOCK; t += 2 * LANES) {
    Vec sums[N][R][2] = {};
    for (int64_t d = 0; d < span.head_dim; d += A::STEP) {
      UNROLL for (int n = 0; n < N; ++n) {
        const auto* row = span.keys[first + n] + d * BLOCK + t * A::STEP;
        prefetch_bytes<2 * LANES * A::STEP * sizeof *row>(row + span.head_dim * BLOCK);
        const Vec k[2] = {A::fetch(row), A::fetch(row + LANES * A::STEP)};
        UNROLL for (int r = 0; r < R; ++r)
          UNROLL for (int v = 0; v < 2; ++v) sums[n][r][v] = A::add(sums[n][r][v], q + d * R + r * A::STEP, k[v]);
      }
    }
    UNROLL for (int n = 0; n < N; ++n)
      UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < 2; ++v) store(scores + r * SPAN + (first + n) * BLOCK + t + v * LANES, sums[n][r][v]);
  }
}

// V vectors of each query's weighted sum of `count` values, from dimension d on.
template <class A, int R, int V>
INLINE void sum_values(const typename A::Operand* weights, const SpanBlocks<typename A::Cached>& span, int64_t count,
                       int64_t d, float* partials) {
  Vec sums[R][V] = {};
  for (int64_t first = 0; first < count; first += BLOCK) {
    const auto* value = span.keys[first / BLOCK] + BLOCK * span.head_dim + d * A::STEP;
    const auto* ahead = span.next_keys[first / BLOCK] + d * A::STEP;
    const int64_t end = least(count, first + BLOCK), stride = span.width * A::STEP;
    const auto add = [&](int64_t t, uint32_t kept_bits) __attribute__((always_inline)) {
      prefetch_bytes<V * LANES * A::STEP * sizeof *value>(ahead);
      Vec values[V];
      UNROLL for (int v = 0; v < V; ++v) values[v] = (Vec)((Bits)A::fetch(value + v * LANES * A::STEP) & kept_bits);
      UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < V; ++v) sums[r][v] = A::add(sums[r][v], weights + r * SPAN + t, values[v]);
    };
    int64_t t = first;
    for (; t + A::STEP <= end; t += A::STEP, value += stride, ahead += stride) add(t, 0xffffffff);
    // The last value may be half of a pair. The other half could be a stale NaN, which a weight of 0 would let through.
    if (A::STEP == 2 && t < end) add(t, 0xffff);
  }
  UNROLL for (int r = 0; r < R; ++r)
    UNROLL for (int v = 0; v < V; ++v) store(partials + r * Partial::floats(span.width) + d + v * LANES, sums[r][v]);
}

template <class A, int R>
NOINLINE void score_span(const typename A::Operand* q, const SpanBlocks<typename A::Cached>& span, int blocks, float* scores) {
  constexpr int N = least(SPAN / BLOCK, ROWS / R);
  for (int i = 0; i < blocks; i += N)
    with_count<N>(blocks - i, [&](auto n) __attribute__((always_inline)) { score_blocks<A, R, n.value>(q, span, i, scores); });
}

template <class A, int R>
NOINLINE void sum_span(const typename A::Operand* weights, const SpanBlocks<typename A::Cached>& span, int64_t count,
                       float* partials) {
  constexpr int V = 2 * R <= ROWS ? 4 : 2;
  int64_t d = 0;
  for (; d + V * LANES <= span.width; d += V * LANES) sum_values<A, R, V>(weights, span, count, d, partials);
  for (; d < span.width; d += LANES) sum_values<A, R, 1>(weights, span, count, d, partials);
}

// As sum_values, for values that lie anywhere.
template <int R, int V, class T>
INLINE void sum_listed_values(const float* weights, const T* const* listed, int64_t count, int64_t d, int64_t width,
                              float* partials) {
  Vec sums[R][V] = {};
  for (int64_t t = 0; t < count; ++t) {
    Vec values[V];
    UNROLL for (int v = 0; v < V; ++v) values[v] = load(listed[t] + d + v * LANES);
    UNROLL for (int r = 0; r < R; ++r)
      UNROLL for (int v = 0; v < V; ++v) sums[r][v] = fma(splat(weights[r * SPAN + t]), values[v], sums[r][v]);
  }
  UNROLL for (int r = 0; r < R; ++r)
    UNROLL for (int v = 0; v < V; ++v) store(partials + r * Partial::floats(width) + d + v * LANES, sums[r][v]);
}

}  // namespace
}  // namespace trireme
