// Tiles of a matrix product whose weights are floating-point numbers.
#pragma once
#include "matrix.h"
#include "simd.h"

namespace trireme {
namespace {

constexpr int PANEL = 2 * LANES;
constexpr int64_t LINE = 64;

// Weights to fetch from memory while a tile computes: at each step of its loop, a few lines that are
// `gap` bytes apart, and then `step` bytes further on.
struct Prefetch {
  const char* from;
  int64_t gap, step;

  // Field by field, as one wide copy would wait for every store before it to end.
  INLINE Prefetch moved(int64_t bytes) const { return {from + bytes, gap, step}; }
};

// The type that rows are packed in for weights of type W.
template <class W>
struct Operand {
  using type = float;
};

// Adds the products of two neighbouring inputs to a tile of R rows and one panel.
template <int R, class W>
INLINE void multiply_pair(const float* x, const W* w, Vec (&sums)[R][2]) {
  UNROLL for (int k = 0; k < 2; ++k) {
    Vec weights[2];
    UNROLL for (int v = 0; v < 2; ++v) {
      if constexpr (__is_same(W, BFloat16)) {
        const Bits pairs = read<Bits>(w + v * PANEL);
        weights[v] = (Vec)(k ? pairs & 0xffff0000 : pairs << 16);
      } else {
        weights[v] = load(w + k * PANEL + v * LANES);
      }
    }
    UNROLL for (int r = 0; r < R; ++r) {
      const Vec input = splat(x[r * CHUNK + k]);
      UNROLL for (int v = 0; v < 2; ++v) sums[r][v] = fma(input, weights[v], sums[r][v]);
    }
  }
}

#if defined(__AVX512BF16__)
template <>
struct Operand<BFloat16> {
  using type = BFloat16;
};

template <int R>
INLINE void multiply_pair(const BFloat16* x, const BFloat16* w, Vec (&sums)[R][2]) {
  const Bits weights[2] = {read<Bits>(w), read<Bits>(w + PANEL)};
  UNROLL for (int r = 0; r < R; ++r) {
    const Bits inputs = Bits{} + read<uint32_t>(x + r * CHUNK);
    UNROLL for (int v = 0; v < 2; ++v)
      sums[r][v] = _mm512_dpbf16_ps(sums[r][v], (__m512bh)inputs, (__m512bh)weights[v]);
  }
}
#endif

template <class W>
constexpr int LINES = ceil_div(2 * PANEL * sizeof(W), LINE);  // In a panel, for each pair of inputs.

// R packed rows times P panels, which are so many `apart`. Prefetches into L1 if NEAR, else into L2.
template <int R, int P, bool NEAR, class X, class W>
NOINLINE void multiply_tile(const X* x, const W* w, int64_t depth, int64_t apart, const Prefetch& first, Vec* out) {
  const int64_t stride = apart * depth * PANEL;
  Prefetch ahead = first.moved(0);
  Vec sums[P][R][2] = {};
  for (const W* end = w + depth * PANEL; w < end; x += R * CHUNK) {
    _Pragma("GCC unroll 1") for (int k = 0; k < CHUNK; k += 2, w += 2 * PANEL, ahead.from += ahead.step) {
      UNROLL for (int p = 0; p < P; ++p) {
        UNROLL for (int line = 0; line < LINES<W>; ++line)
          __builtin_prefetch(ahead.from + p * stride * sizeof(W) + line * ahead.gap, 0, NEAR ? 3 : 2);
        multiply_pair<R>(x + k, w + p * stride, sums[p]);
      }
    }
  }
  UNROLL for (int p = 0; p < P; ++p)
    UNROLL for (int r = 0; r < R; ++r)
      UNROLL for (int v = 0; v < 2; ++v) *out++ = sums[p][r][v];
}

// Lays rows out as [depth / CHUNK][rows][CHUNK], so that a tile reads them as one stream.
template <class X>
void pack_rows(const float* x, int64_t rows, int64_t inputs, int64_t depth, X* packed) {
  for (int64_t chunk = 0; chunk < depth; chunk += CHUNK)
    for (int64_t r = 0; r < rows; ++r)
      for (int64_t k = chunk; k < chunk + CHUNK; k += LANES, packed += LANES)
        store(packed, load(x + r * inputs + k, inputs - k));
}

// How few rows read their weights. On Zen 4, more streams or prefetching into L1 cost a fifth of the bandwidth.
// On Zen 5, integer tiles and tall tiles are up to a sixth faster with only one stream.
#if defined(__AVX512BF16__)
constexpr int MOST_STREAMS = 2;
constexpr bool STREAMS_INTO_L1 = false, PREFERS_ONE_STREAM = true;
#else
constexpr int MOST_STREAMS = 4;
constexpr bool STREAMS_INTO_L1 = true, PREFERS_ONE_STREAM = false;
#endif

// A format, as Product in linear.h wants it.
template <class W>
struct Dense {
  using X = typename Operand<W>::type;
  static constexpr int TILE = ROWS, FEW = ROWS / 2, STEP_LINES = LINES<W>;
  static constexpr bool READS_AS_IT_GOES = true;  // Or hold() reads the whole panel at once.
  static constexpr int streams(int rows) { return least(MOST_STREAMS, ROWS / rows); }

  const Linear& m;
  const int64_t depth = round_up(m.inputs, CHUNK), steps = depth / 2;
  const int64_t row_bytes = depth * sizeof(X), panel_bytes = depth * PANEL * sizeof(W);

  void pack(const float* x, int64_t rows, void* to) const { pack_rows(x, rows, m.inputs, depth, static_cast<X*>(to)); }

  template <int R, int P, bool NEAR = STREAMS_INTO_L1>
  void multiply(const void* x, int64_t panel, int64_t apart, const Prefetch& ahead, Vec* out) const {
    const W* w = static_cast<const W*>(m.weight) + panel * depth * PANEL;
    multiply_tile<R, P, NEAR>(static_cast<const X*>(x), w, depth, apart, ahead, out);
  }

  auto hold(int64_t panel) const {
    return [this, panel](auto r, const void* x, const Prefetch& ahead, Vec* out) {
      multiply<r.value, 1, false>(x, panel, 0, ahead, out);
    };
  }
};

}  // namespace
}  // namespace trireme
