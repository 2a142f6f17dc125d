// Tiles of a matrix product between quantized weights and inputs rounded to integers.
//
// Each run of each row has a scale of its own, so a row still owes nothing to its neighbours. A
// span's integer sum is exact, and the spans are added in order.
#pragma once
#include <type_traits>

#include "quantized.h"

#if defined(__AVX2__)
namespace trireme {
namespace {

template <int SPANS>
struct Run {
  int8_t values[RUN];
  float scale, totals[SPANS];  // A total is the sum of what a span's values stand for.
};

// Stores the low byte of each lane.
INLINE void narrow(int8_t* to, Vec v) {
#if defined(__AVX512F__)
  const __m128i bytes = _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)v);
#else
  const __m256i low = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
  const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
#endif
  std::memcpy(to, &bytes, LANES);
}

// AVX2 adds each two neighbouring products in 16 bits. With 8-bit codes that holds only if the sizes of the two
// inputs add up to at most 128. The scale takes their sum to TOP, and rounding adds at most 1.
// The result is the bits of a float. As integers they compare alike, and a NaN is the largest.
template <int BITS>
INLINE Ints size_to_fit(Vec x) {
  Vec size = (Vec)((Ints)x & 0x7fffffff);
#if !defined(__AVX512F__)
  if (BITS == 8) size += _mm256_permute_ps(size, 0xb1);
#endif
  return (Ints)size;
}

// Rounds up to LANES runs, which share the work of finding their scales and totals.
// The scales and the totals are multiplied by `unit`.
template <int BITS, int SPANS>
INLINE void round_runs(const Vec (&inputs)[LANES][RUN / LANES], int count, float unit, Run<SPANS>* runs) {
  constexpr float TOP = 126;          // Even, so that two equal neighbours are exact too.
  constexpr float SHIFT = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  Ints sizes[LANES];
  UNROLL for (int i = 0; i < LANES; ++i) {
    sizes[i] = Ints{};
    UNROLL for (const Vec& x : inputs[i]) sizes[i] = size_to_fit<BITS>(x) > sizes[i] ? size_to_fit<BITS>(x) : sizes[i];
  }
  const Vec bounds = (Vec)max_each(sizes), factors = bounds > 1e-30f ? TOP / bounds : Vec{}, scales = bounds * (unit / TOP);
  Vec sums[SPANS][LANES];
  UNROLL for (int i = 0; i < LANES; ++i) {
    UNROLL for (int span = 0; span < SPANS; ++span) sums[span][i] = Vec{};
    UNROLL for (int v = 0; v < RUN / LANES; ++v) {
      const Vec shifted = fma(inputs[i][v], splat(factors[i]), splat(SHIFT));
      sums[v * LANES * SPANS / RUN][i] += shifted - SHIFT;
      if (i < count) narrow(runs[i].values + v * LANES, shifted);
    }
  }
  for (int i = 0; i < count; ++i) runs[i].scale = scales[i];
  UNROLL for (int span = 0; span < SPANS; ++span) {
    const Vec totals = sum_each(sums[span]) * scales;
    for (int i = 0; i < count; ++i) runs[i].totals[span] = totals[i];
  }
}

// Turns E2M1's codes, one in each byte, into the unsigned integers 2 * value + ZERO.
struct DoubledE2M1 {
  static constexpr int ZERO = 12;

  static INLINE Bits of(Bits codes) {
    const __m128i table = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
#if defined(__AVX512F__)
    return (Bits)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, table), (__m512i)codes);
#else
    return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), (__m256i)codes);
#endif
  }
};

// How four unsigned codes of so many bits meet four inputs.
template <int BITS>
struct Dot {
  static INLINE Bits spread(const int8_t* inputs) {
#if defined(__AVX512F__)
    return Bits{} + read<uint32_t>(inputs);
#else
    Bits bits;  // On AMD's cores the integer form, which the compiler would pick, takes an arithmetic unit too.
    asm("vbroadcastss %1, %0" : "=x"(bits) : "m"(*reinterpret_cast<const char(*)[4]>(inputs)));
    return bits;
#endif
  }

  static INLINE Ints add(Ints sum, Bits codes, Bits inputs) {
#if defined(__AVX512F__)
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)inputs);
#else
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
    if (BITS == 4) sum = (Ints)_mm256_add_epi16((__m256i)sum, pairs);  // A whole run of these fits in 16 bits.
    if (BITS > 4) sum += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    asm("" : "+x"(sum));  // Or the compiler reorders the additions, and runs out of registers.
    return sum;
#endif
  }

  static INLINE Vec total(Ints sum) {
#if !defined(__AVX512F__)
    if (BITS == 4) sum = (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1));
#endif
    return __builtin_convertvector(sum, Vec);
  }
};

template <int VECTORS>
INLINE void clear_sums(Vec* sums, int64_t panels) {
  Vec zero{};
  asm("" : "+x"(zero));  // Or this becomes a slow string instruction.
  for (int p = 0; p < panels; ++p)
    UNROLL for (int i = 0; i < VECTORS; ++i) sums[VECTORS * p + i] = zero;
}

// `plain` is integers with float scales and perhaps zeros. It spares the commonest matrices the branches that
// `general` takes for every span. With `e2m1`, the codes are those 4-bit floats.
enum class Kind { plain, general, e2m1 };

template <Kind KIND, int BITS, int SPANS = 1>
struct Integer : Codes {
  static constexpr bool PLAIN = KIND == Kind::plain, E2M1 = KIND == Kind::e2m1;
  using D = Dot<E2M1 ? 5 : BITS>;
  using Inputs = Run<SPANS>;
  static constexpr int TILE = LANES / 2, FEW = 4;
  static constexpr int QUADS = RUN / 4;
  static constexpr bool READS_AS_IT_GOES = true;
  static constexpr int streams(int) { return PREFERS_ONE_STREAM ? 1 : MOST_STREAMS; }

  const int64_t row_bytes = q.runs * sizeof(Inputs);

  Integer(const Linear& m) : Codes{m} {}

  // As [runs][rows].
  void pack(const float* x, int64_t rows, void* to) const {
    const int64_t all = q.runs * rows;
    for (int64_t first = 0, run = 0, r = 0; first < all; first += LANES) {
      const int count = least(LANES, all - first);
      Vec inputs[LANES][RUN / LANES];
      for (int i = 0; i < count; ++i) {
        gather(x + r * m.inputs, run, inputs[i]);
        if (++r == rows) r = 0, ++run;
      }
      for (int i = count; i < LANES; ++i) std::memcpy(inputs[i], inputs[0], sizeof inputs[0]);
      round_runs<BITS>(inputs, count, E2M1 ? 0.5f : 1.f, static_cast<Inputs*>(to) + first);
    }
  }

  // `w` is the start of the span's run.
  template <int R, bool NEAR>
  INLINE void multiply_span(const Inputs* x, const uint32_t* w, int span, const Prefetch& ahead, Ints (&sums)[R][2]) const {
    UNROLL for (int i = 0; i < QUADS / SPANS; ++i) {
      // The run's words are prefetched one at a time, spread evenly over its turns.
      const int turn = span * QUADS / SPANS + i, word = turn * BITS / QUADS;
      if (turn * BITS % QUADS < BITS)
        UNROLL for (int line = 0; line < STEP_LINES; ++line)
          __builtin_prefetch(ahead.from + word * ahead.step + line * ahead.gap, 0, NEAR ? 3 : 2);
      const int quad = BITS < 8 && SPANS == 1 ? turn / 2 + turn % 2 * 4 : turn;  // A word's two nibbles in a row.
      Bits codes[2] = {four_codes(w, BITS, quad), four_codes(w + LANES, BITS, quad)};
      if (E2M1) UNROLL for (Bits& four : codes) four = DoubledE2M1::of(four);
      UNROLL for (int r = 0; r < R; ++r) {
        const Bits inputs = D::spread(x[r].values + 4 * quad);
        UNROLL for (int v = 0; v < 2; ++v) sums[r][v] = D::add(sums[r][v], codes[v], inputs);
      }
    }
  }

  // Adds a span's integer sums, scaled, to the results.
  template <int R>
  INLINE void add_span(const Inputs* x, int span, const Scaling& s, const Ints (&sums)[R][2], Vec* results) const {
    UNROLL for (int v = 0; v < 2; ++v) {
      const Vec offset = E2M1 ? s.scales[v] * float{DoubledE2M1::ZERO} : fma(s.zeros[v], s.scales[v], s.minimums[v]);
      UNROLL for (int r = 0; r < R; ++r) {
        const Vec sum = D::total(sums[r][v]) * x[r].scale, total = splat(x[r].totals[span]);
        Vec& result = results[2 * r + v];
        if (PLAIN)
          result = fma(fma(-s.zeros[v], total, sum), s.scales[v], result);
        else
          result = fma(-offset, total, fma(sum, s.scales[v], result));
      }
    }
  }

  // Prefetches into L1 if NEAR, else into L2.
  template <int R, bool NEAR>
  NOINLINE void multiply_panels(const Inputs* x, int64_t panel, int64_t panels, int64_t apart, const Prefetch& first,
                                Vec* __restrict out) const {
    Prefetch ahead = first.moved(0);
    const uint32_t* w = words(panel, 0);
    clear_sums<2 * R>(out, panels);
    for (int64_t run = 0; run < q.runs; ++run, x += R, w += BITS * PANEL, ahead.from += BITS * ahead.step) {
      _Pragma("GCC unroll 1") for (int p = 0; p < panels; ++p) {
        const int64_t on = p * apart;
        const Prefetch own = ahead.moved(on * panel_bytes);
        UNROLL for (int span = 0; span < SPANS; ++span) {
          Ints sums[R][2] = {};
          multiply_span<R, NEAR>(x, w + on * steps * PANEL, span, own, sums);
          asm("" : "+r"(x));  // Or the rows' scales are loaded early, and spilled.
          const int64_t place = run * SPANS + span;
          const Scaling s = PLAIN ? plain_scaling(panel + on, place) : scaling<!E2M1>(panel + on, place);
          add_span<R>(x, span, s, sums, out + 2 * R * p);
        }
      }
    }
  }

  template <int R, int P>
  void multiply(const void* x, int64_t panel, int64_t apart, const Prefetch& ahead, Vec* out) const {
    multiply_panels<R, STREAMS_INTO_L1>(static_cast<const Inputs*>(x), panel, P, apart, ahead, out);
  }

  auto hold(int64_t panel) const {
    return [this, panel](auto r, const void* x, const Prefetch& ahead, Vec* out) {
      multiply_panels<r.value, false>(static_cast<const Inputs*>(x), panel, 1, 0, ahead, out);
    };
  }
};

}  // namespace
}  // namespace trireme
#endif
