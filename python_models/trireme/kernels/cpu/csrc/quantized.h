// Tiles of a matrix product whose weights are quantized, and are widened to float32 on the way.
#pragma once
#include "dense.h"
#include "pool.h"

namespace trireme {
namespace {

// What the formats of quantized weights share. A step is one 32-bit word for each output of a panel.
struct Codes {
  static constexpr int STEP_LINES = ceil_div(PANEL * 4, LINE);

  const Linear& m;
  const Quantization& q = m.quantization;
  const int64_t steps = q.runs * q.bits, panel_bytes = steps * PANEL * 4;

  const uint32_t* words(int64_t panel, int64_t run) const {
    return static_cast<const uint32_t*>(m.weight) + (panel * steps + run * q.bits) * PANEL;
  }

  // The scales and zero points of one run of a panel.
  INLINE void factors(int64_t panel, int64_t run, Vec (&scales)[2], Vec (&zeros)[2]) const {
    const int64_t at = (panel * q.groups + q.run_groups[run]) * PANEL;
    with_dtype(m.dtype, [&](auto t) __attribute__((always_inline)) {
      using T = decltype(t);
      const auto fetch = [&](const void* from, Vec (&to)[2]) __attribute__((always_inline)) {
        __builtin_prefetch(static_cast<const T*>(from) + at + 8 * PANEL);
        UNROLL for (int v = 0; v < 2; ++v) to[v] = load(static_cast<const T*>(from) + at + v * LANES);
      };
      fetch(q.scales, scales);
      if (q.zeros) return fetch(q.zeros, zeros);
      zeros[0] = zeros[1] = splat(1 << (q.bits - 1));
    });
  }

  // The inputs of one run of a row, with zeros for padding.
  INLINE void gather(const float* row, int64_t run, Vec (&to)[RUN / LANES]) const {
    const int64_t first = run * RUN;
    if (!q.columns && !q.factors) {
      UNROLL for (int v = 0; v < RUN / LANES; ++v) to[v] = load(row + first + v * LANES, m.inputs - first - v * LANES);
      return;
    }
    float values[RUN];
    for (int k = 0; k < RUN; ++k) {
      const int64_t column = q.columns ? q.columns[first + k] : first + k;
      values[k] = column >= m.inputs ? 0 : q.factors ? row[column] * q.factors[column] : row[column];
    }
    std::memcpy(to, values, sizeof values);
  }
};

// Looks up the low four bits of each byte. Vector j of the result is for the words' bytes j.
struct Book {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // AVX2 shuffles bytes far faster than floats, so each of a float's bytes is looked up alone.
  __m256i planes[4];

  Book(const float* book) {
    uint8_t bytes[4][32] = {};
    for (int i = 0; book && i < 4 * 32; ++i) bytes[i / 32][i % 32] = reinterpret_cast<const uint8_t*>(book + i % 16)[i / 32];
    std::memcpy(planes, bytes, sizeof bytes);
  }

  INLINE void look_up(Bits codes, Vec (&to)[4]) const {
    const __m256i transpose = _mm256_broadcastsi128_si256(_mm_setr_epi32(0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703));
    const __m256i index = _mm256_shuffle_epi8((__m256i)(codes & 0x0f0f0f0f), transpose);
    __m256i b[4];
    UNROLL for (int i = 0; i < 4; ++i) b[i] = _mm256_shuffle_epi8(planes[i], index);
    const __m256i low[2] = {_mm256_unpacklo_epi8(b[0], b[1]), _mm256_unpackhi_epi8(b[0], b[1])};
    const __m256i high[2] = {_mm256_unpacklo_epi8(b[2], b[3]), _mm256_unpackhi_epi8(b[2], b[3])};
    UNROLL for (int i = 0; i < 2; ++i) {
      to[2 * i] = (Vec)_mm256_unpacklo_epi16(low[i], high[i]);
      to[2 * i + 1] = (Vec)_mm256_unpackhi_epi16(low[i], high[i]);
    }
  }
#else
  const float* book;

  INLINE void look_up(Bits codes, Vec (&to)[4]) const {
    UNROLL for (int j = 0; j < 4; ++j, codes >>= 8) {
#if defined(__AVX512F__)
      to[j] = _mm512_maskz_permutexvar_ps(0xffff, (__m512i)codes, load(book));
#else
      to[j] = Vec{book[codes[0] & 15], book[codes[1] & 15], book[codes[2] & 15], book[codes[3] & 15]};
#endif
    }
  }
#endif
};

struct Widened : Codes {
  static constexpr int TILE = ROWS, FEW = ROWS / 2;
  static constexpr int streams(int rows) { return rows == 1 ? 2 : 1; }

  const int64_t depth = q.runs * RUN, row_bytes = depth * sizeof(float);
  const Book book{q.book};

  Widened(const Linear& m) : Codes{m} {}

  // As pack_rows does.
  void pack(const float* x, int64_t rows, void* to) const {
    for (int64_t run = 0; run < q.runs; ++run) {
      for (int64_t r = 0; r < rows; ++r) {
        Vec inputs[RUN / LANES];
        gather(x + r * m.inputs, run, inputs);
        for (int k = 0; k < RUN; k += LANES)
          store(static_cast<float*>(to) + (run * RUN + k - k % CHUNK) * rows + r * CHUNK + k % CHUNK, inputs[k / LANES]);
      }
    }
  }

  // Calls take(first, j, v, weights) for each input first + j of a run, in order, and for both vectors of the panel.
  template <bool BOOK, class F>
  INLINE void widen(int64_t panel, int64_t run, const F& take) const {
    Vec scales[2], zeros[2];
    factors(panel, run, scales, zeros);
    const int bits = BOOK ? 4 : q.bits;
    const uint32_t *from = words(panel, run), mask = (1 << bits) - 1;
    _Pragma("GCC unroll 1") for (int first = 0; first < RUN; first += 4) {
      UNROLL for (int v = 0; v < 2; ++v) {
        const Bits codes = read<Bits>(from + (first / 4 & (bits - 1)) * PANEL + v * LANES) >> (first / 4 & bits);
        Vec four[4] = {};
        if (BOOK) book.look_up(codes, four);
        UNROLL for (int j = 0; j < 4; ++j) {
          const Vec level = BOOK ? four[j] : __builtin_convertvector((Ints)(codes >> 8 * j & mask), Vec) - zeros[v];
          take(first, j, v, level * scales[v]);
        }
      }
    }
  }

  template <int R, int P, bool BOOK>
  NOINLINE void multiply_as(const float* x, int64_t panel, int64_t apart, Prefetch ahead, Vec* out) const {
    Vec sums[P][R][2] = {};
    for (int64_t run = 0; run < q.runs; ++run, x += R * RUN, ahead.from += q.bits * ahead.step) {
      UNROLL for (int p = 0; p < P; ++p) {
        for (int64_t byte = 0; byte < q.bits * ahead.step; byte += LINE)
          __builtin_prefetch(ahead.from + p * apart * panel_bytes + byte);
        widen<BOOK>(panel + p * apart, run, [&](int first, int j, int v, Vec weights) __attribute__((always_inline)) {
          const float* input = x + (first & -CHUNK) * R + (first & (CHUNK - 1)) + j;
          UNROLL for (int r = 0; r < R; ++r) sums[p][r][v] = fma(splat(input[r * CHUNK]), weights, sums[p][r][v]);
        });
      }
    }
    UNROLL for (int i = 0; i < 2 * R * P; ++i) out[i] = sums[i / 2 / R][i / 2 % R][i % 2];
  }

  template <int R, int P>
  void multiply(const void* x, int64_t panel, int64_t apart, Prefetch ahead, Vec* out) const {
    if (q.book) return multiply_as<R, P, true>(static_cast<const float*>(x), panel, apart, ahead, out);
    multiply_as<R, P, false>(static_cast<const float*>(x), panel, apart, ahead, out);
  }

  // As [depth][PANEL] floats.
  NOINLINE const float* widen_panel(int64_t panel) const {
    float* const all = static_cast<float*>(scratch(Scratch::panel, depth * PANEL * sizeof(float)));
    for (int64_t run = 0; run < q.runs; ++run) {
      const auto keep = [&](int first, int j, int v, Vec weights) {
        store(all + (run * RUN + first + j) * PANEL + v * LANES, weights);
      };
      q.book ? widen<true>(panel, run, keep) : widen<false>(panel, run, keep);
    }
    return all;
  }

  auto hold(int64_t panel) const {
    return [this, weights = widen_panel(panel)](auto r, const void* x, Prefetch ahead, Vec* out) {
      ahead.step = ahead.step * steps / (depth / 2);
      multiply_tile<r.value, 1, false>(static_cast<const float*>(x), weights, depth, 0, ahead, out);
    };
  }
};

}  // namespace
}  // namespace trireme
