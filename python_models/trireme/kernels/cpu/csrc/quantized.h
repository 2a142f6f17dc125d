// Tiles of a matrix product whose weights are quantized, and are widened to float32 on the way.
#pragma once
#include "dense.h"
#include "pool.h"

namespace trireme {
namespace {

// Widens as many signed bytes to T as fill a vector.
template <class T>
INLINE auto extend(const void* from) {
  typedef T Lanes __attribute__((vector_size(LANES * 4)));
  constexpr bool SHORT = sizeof(T) == 2;
#if defined(__AVX512F__)
  if (SHORT) return (Lanes)_mm512_maskz_cvtepi8_epi16(~0u, read<__m256i>(from));
  return (Lanes)_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(from));
#elif defined(__AVX2__)
  if (SHORT) return (Lanes)_mm256_cvtepi8_epi16(read<__m128i>(from));
  return (Lanes)_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from)));
#else
  Lanes lanes{};
  UNROLL for (int i = 0; i < (SHORT ? PANEL : LANES); ++i) lanes[i] = static_cast<const int8_t*>(from)[i];
  return lanes;
#endif
}

// Widens 8-bit floats by way of float16, whose top bits they become. That also handles their subnormals at full speed.
struct Float8 {
  int16_t shift, mask;  // The first is a power of two to multiply by.
  float factor;         // What the results are yet to be multiplied by, as e4m3's exponent has a smaller bias.

  static constexpr Float8 of(Byte type) { return type == Byte::e4m3 ? Float8{128, ~0x4000, 256} : Float8{256, ~0, 1}; }

  INLINE void widen(const int8_t* from, Vec (&to)[2]) const {
    const auto bits = extend<int16_t>(from) * shift & mask;
#if defined(__AVX512F__)
    to[0] = _mm512_maskz_cvtph_ps(0xffff, _mm512_maskz_extracti64x4_epi64(15, (__m512i)bits, 0));
    to[1] = _mm512_maskz_cvtph_ps(0xffff, _mm512_maskz_extracti64x4_epi64(15, (__m512i)bits, 1));
#elif defined(__AVX2__)
    to[0] = _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)bits));
    to[1] = _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)bits, 1));
#else
    UNROLL for (int v = 0; v < 2; ++v) to[v] = load(reinterpret_cast<const Float16*>(&bits) + v * LANES);
#endif
  }
};

// The codes of the inputs 4 * quad to 4 * quad + 3 of a run, one in each byte, for one vector of a panel.
INLINE Bits four_codes(const uint32_t* run, int bits, int quad) {
  if (bits == 8) return read<Bits>(run + quad * PANEL);
  const Bits low = read<Bits>(run + (quad & 3) * PANEL) >> (quad & 4) & 0x0f0f0f0f;
  if (bits == 4) return low;
  const int extra = bits - 4, at = quad * extra, shift = at & 7;
  const Bits high = read<Bits>(run + (4 + at / 8) * PANEL);
  return low | ((shift < 4 ? high << (4 - shift) : high >> (shift - 4)) & ((1u << extra) - 1) * 0x10101010);
}

// What turns one span's codes into weights, for both vectors of a panel: (code - zero) * scale - minimum.
struct Scaling {
  Vec scales[2], zeros[2], minimums[2];
};

// What the formats of quantized weights share. A step is one 32-bit word for each output of a panel.
struct Codes {
  static constexpr int STEP_LINES = ceil_div(PANEL * 4, LINE);

  const Linear& m;
  const Quantization& q = m.quantization;
  const int64_t steps = q.runs * q.bits, panel_bytes = steps * PANEL * 4;

  const uint32_t* words(int64_t panel, int64_t run) const {
    return static_cast<const uint32_t*>(m.weight) + (panel * steps + run * q.bits) * PANEL;
  }

  template <class T>
  static INLINE void fetch(const T* from, Vec (&to)[2]) {
    __builtin_prefetch(from + 8 * PANEL);
    UNROLL for (int v = 0; v < 2; ++v) to[v] = load(from + v * LANES);
  }

  // A panel's width of scales, zeros or minimums.
  INLINE void fetch(const void* all, int64_t at, Vec (&to)[2]) const {
    if (q.scale_type == Byte::none)
      return with_dtype(m.dtype, [&](auto t) __attribute__((always_inline)) {
        fetch(static_cast<const decltype(t)*>(all) + at, to);
      });
    const int8_t* from = static_cast<const int8_t*>(all) + at;
    __builtin_prefetch(from + 16 * PANEL);
    if (q.scale_type == Byte::e4m3) {
      constexpr Float8 E4M3 = Float8::of(Byte::e4m3);
      E4M3.widen(from, to);
      UNROLL for (Vec& scale : to) scale *= E4M3.factor;
      return;
    }
    UNROLL for (int v = 0; v < 2; ++v) {
      const Ints bytes = extend<int32_t>(from + v * LANES);
      // The least E8M0, 2^-127, becomes 0. As a subnormal it would slow down every product with it.
      to[v] = q.scale_type == Byte::int8 ? __builtin_convertvector(bytes, Vec) : (Vec)((bytes & 255) << 23);
    }
  }

  INLINE void fetch(const void* all, const float* supers, int64_t panel, int64_t group, Vec (&to)[2]) const {
    fetch(all, (panel * q.groups + group) * PANEL, to);
    if (!supers) return;
    Vec factors[2];
    fetch(supers + (panel * q.super_group_count + q.super_groups[group]) * PANEL, factors);
    UNROLL for (int v = 0; v < 2; ++v) to[v] *= factors[v];
  }

  // `span` counts from the start of the row. Unless the codes are INTEGERS, only the scales are filled in.
  template <bool INTEGERS>
  INLINE Scaling scaling(int64_t panel, int64_t span) const {
    const int64_t group = q.run_groups[span];
    Scaling s{};
    fetch(q.scales, q.super_scales, panel, group, s.scales);
    if (!INTEGERS) return s;
    if (q.zeros)
      fetch(q.zeros, nullptr, panel, group, s.zeros);
    else if (q.minimums)
      fetch(q.minimums, q.super_minimums, panel, group, s.minimums);
    else
      s.zeros[0] = s.zeros[1] = splat(1 << (q.bits - 1));
    return s;
  }

  // The same, for integers whose scales are floats, with no minimums and no second level.
  INLINE Scaling plain_scaling(int64_t panel, int64_t span) const {
    const int64_t at = (panel * q.groups + q.run_groups[span]) * PANEL;
    Scaling s{};
    with_dtype(m.dtype, [&](auto t) __attribute__((always_inline)) {
      fetch(static_cast<const decltype(t)*>(q.scales) + at, s.scales);
      if (q.zeros)
        fetch(static_cast<const decltype(t)*>(q.zeros) + at, s.zeros);
      else
        s.zeros[0] = s.zeros[1] = splat(1 << (q.bits - 1));
    });
    return s;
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

enum class Levels { integers, book, floats };  // What a code stands for.

struct Widened : Codes {
  static constexpr bool READS_AS_IT_GOES = false;
  static constexpr int TILE = ROWS, FEW = ROWS / 2;
  static constexpr int streams(int rows) { return rows == 1 ? 2 : 1; }

  const int64_t depth = q.runs * RUN, row_bytes = depth * sizeof(float);
  const Book book{q.book};
  const Float8 float8 = Float8::of(q.float_type);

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

  template <class F>
  INLINE void with_levels(const F& f) const {
    if (q.book) return f(Count<int(Levels::book)>{});
    if (q.float_type != Byte::none) return f(Count<int(Levels::floats)>{});
    f(Count<int(Levels::integers)>{});
  }

  // Calls take(first, j, v, weights) for each input first + j of a run, in order, and for both vectors of the panel.
  template <Levels LEVELS, class F>
  INLINE void widen(int64_t panel, int64_t run, const F& take) const {
    const uint32_t* from = words(panel, run);
    const int length = q.spans == 1 ? RUN : RUN / 2;
    _Pragma("GCC unroll 1") for (int span = 0, first = 0; first < RUN; ++span) {
      Scaling s = scaling<LEVELS == Levels::integers>(panel, run * q.spans + span);
      if (LEVELS == Levels::floats) UNROLL for (Vec& scale : s.scales) scale *= float8.factor;
      _Pragma("GCC unroll 1") for (const int end = first + length; first < end; first += 4)
        widen_quad<LEVELS>(from, first, s, take);
    }
  }

  template <Levels LEVELS, class F>
  INLINE void widen_quad(const uint32_t* run, int first, const Scaling& s, const F& take) const {
    if constexpr (LEVELS == Levels::floats) {
      UNROLL for (int j = 0; j < 4; ++j) {
        Vec levels[2];
        float8.widen(reinterpret_cast<const int8_t*>(run) + (first + j) * PANEL, levels);
        UNROLL for (int v = 0; v < 2; ++v) take(first, j, v, levels[v] * s.scales[v]);
      }
    } else if constexpr (LEVELS == Levels::book) {
      UNROLL for (int v = 0; v < 2; ++v) {
        Vec levels[4];
        book.look_up(read<Bits>(run + (first / 4 & 3) * PANEL + v * LANES) >> (first / 4 & 4), levels);
        UNROLL for (int j = 0; j < 4; ++j) take(first, j, v, levels[j] * s.scales[v]);
      }
    } else {
      UNROLL for (int v = 0; v < 2; ++v) {
        const Bits codes = four_codes(run + v * LANES, q.bits, first / 4);
        UNROLL for (int j = 0; j < 4; ++j) {
          const Vec level = __builtin_convertvector((Ints)(codes >> 8 * j & 255), Vec) - s.zeros[v];
          take(first, j, v, fma(level, s.scales[v], -s.minimums[v]));
        }
      }
    }
  }

  template <int R, int P, Levels LEVELS>
  NOINLINE void multiply_as(const float* x, int64_t panel, int64_t apart, const Prefetch& first, Vec* out) const {
    Prefetch ahead = first.moved(0);
    Vec sums[P][R][2] = {};
    for (int64_t run = 0; run < q.runs; ++run, x += R * RUN, ahead.from += q.bits * ahead.step) {
      UNROLL for (int p = 0; p < P; ++p) {
        for (int64_t byte = 0; byte < q.bits * ahead.step; byte += LINE)
          __builtin_prefetch(ahead.from + p * apart * panel_bytes + byte);
        widen<LEVELS>(panel + p * apart, run, [&](int first, int j, int v, Vec weights) __attribute__((always_inline)) {
          const float* input = x + (first & -CHUNK) * R + (first & (CHUNK - 1)) + j;
          UNROLL for (int r = 0; r < R; ++r) sums[p][r][v] = fma(splat(input[r * CHUNK]), weights, sums[p][r][v]);
        });
      }
    }
    UNROLL for (int i = 0; i < 2 * R * P; ++i) out[i] = sums[i / 2 / R][i / 2 % R][i % 2];
  }

  template <int R, int P>
  void multiply(const void* x, int64_t panel, int64_t apart, const Prefetch& ahead, Vec* out) const {
    with_levels([&](auto levels) {
      multiply_as<R, P, Levels(levels.value)>(static_cast<const float*>(x), panel, apart, ahead, out);
    });
  }

  // As [depth][PANEL] floats.
  NOINLINE const float* widen_panel(int64_t panel) const {
    float* const all = static_cast<float*>(scratch(Scratch::panel, depth * PANEL * sizeof(float)));
    for (int64_t run = 0; run < q.runs; ++run) {
      const auto keep = [&](int first, int j, int v, Vec weights) {
        store(all + (run * RUN + first + j) * PANEL + v * LANES, weights);
      };
      with_levels([&](auto levels) { widen<Levels(levels.value)>(panel, run, keep); });
    }
    return all;
  }

  auto hold(int64_t panel) const {
    return [this, weights = widen_panel(panel)](auto r, const void* x, const Prefetch& ahead, Vec* out) {
      const Prefetch slower{ahead.from, ahead.gap, ahead.step * steps / (depth / 2)};
      multiply_tile<r.value, 1, false>(static_cast<const float*>(x), weights, depth, 0, slower, out);
    };
  }
};

}  // namespace
}  // namespace trireme
