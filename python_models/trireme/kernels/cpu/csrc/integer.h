// Tiles of a matrix product between quantized weights and inputs rounded to integers.
//
// Each run of each row has a scale of its own, so a row still owes nothing to its neighbours. A
// run's integer sum is exact, and the runs are added in order.
#pragma once
#include <type_traits>

#include "quantized.h"

#if defined(__AVX2__)
namespace trireme {
namespace {

struct Run {
  int8_t values[RUN];
  float scale, total;  // The second is the sum of what the values stand for.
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
template <int BITS>
INLINE Vec size_to_fit(Vec x) {
  const Vec size = maximum(x, -x);
#if !defined(__AVX512F__)
  if (BITS == 8) return size + _mm256_permute_ps(size, 0xb1);
#endif
  return size;
}

template <int BITS>
INLINE void round_run(const Vec (&inputs)[RUN / LANES], Run& run) {
  constexpr float TOP = 126;  // Even, so that two equal neighbours are exact too.
  Vec largest{}, total{};  // The total becomes NaN if an input is not finite.
  UNROLL for (const Vec& x : inputs) largest = maximum(largest, size_to_fit<BITS>(x)), total = fma(x, Vec{}, total);
  const float bound = max_lanes(largest), factor = bound > 1e-30f ? TOP / bound : 0;
  UNROLL for (int v = 0; v < RUN / LANES; ++v) {
    constexpr float SHIFT = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
    const Vec shifted = fma(inputs[v], splat(factor), splat(SHIFT));
    total += shifted - SHIFT;
    narrow(run.values + v * LANES, shifted);
  }
  run.scale = bound * (1 / TOP);
  run.total = sum_lanes(total) * run.scale;
}

// How a word of codes meets the inputs: in PARTS turns, each with four of them.
template <int BITS>
struct Dot {
  static constexpr int PARTS = 8 / BITS;

  static INLINE Bits codes(Bits word, int part) { return BITS == 4 ? word >> 4 * part & 0x0f0f0f0f : word; }

  static INLINE Bits spread(const int8_t* inputs) {
#if defined(__AVX512F__)
    return Bits{} + read<uint32_t>(inputs);
#else
    Bits bits;  // On AMD's cores the integer form, which the compiler would pick, takes an arithmetic unit too.
    asm("vbroadcastss %1, %0" : "=x"(bits) : "m"(*reinterpret_cast<const char(*)[4]>(inputs)));
    return bits;
#endif
  }

  static constexpr int place(int word, int part) { return 4 * word + part * RUN / 2; }

  static INLINE Ints add(Ints sum, Bits codes, Bits inputs) {
#if defined(__AVX512F__)
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)inputs);
#else
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
    if (BITS == 4) sum = (Ints)_mm256_add_epi16((__m256i)sum, pairs);  // A whole run of these fits in 16 bits.
    if (BITS == 8) sum += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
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

template <int BITS>
struct Integer : Codes {
  using D = Dot<BITS>;
  static constexpr int TILE = LANES / 2, FEW = 4;
  static constexpr int streams(int) { return 4; }

  const int64_t row_bytes = q.runs * sizeof(Run);

  Integer(const Linear& m) : Codes{m} {}

  // As [runs][rows].
  void pack(const float* x, int64_t rows, void* to) const {
    for (int64_t run = 0; run < q.runs; ++run) {
      for (int64_t r = 0; r < rows; ++r) {
        Vec inputs[RUN / LANES];
        gather(x + r * m.inputs, run, inputs);
        round_run<BITS>(inputs, static_cast<Run*>(to)[run * rows + r]);
      }
    }
  }

  template <int R, bool NEAR>
  INLINE void multiply_run(const Run* x, const uint32_t* w, Prefetch ahead, Ints (&sums)[R][2]) const {
    UNROLL for (int word = 0; word < BITS; ++word) {
      UNROLL for (int line = 0; line < STEP_LINES; ++line)
        __builtin_prefetch(ahead.from + word * ahead.step + line * ahead.gap, 0, NEAR ? 3 : 2);
      UNROLL for (int part = 0; part < D::PARTS; ++part) {
        const uint32_t* at = w + word * PANEL;
        const Bits codes[2] = {D::codes(read<Bits>(at), part), D::codes(read<Bits>(at + LANES), part)};
        UNROLL for (int r = 0; r < R; ++r) {
          const Bits inputs = D::spread(x[r].values + D::place(word, part));
          UNROLL for (int v = 0; v < 2; ++v) sums[r][v] = D::add(sums[r][v], codes[v], inputs);
        }
      }
    }
  }

  template <int R, int P, bool NEAR = true>
  NOINLINE void multiply(const void* rows, int64_t panel, int64_t apart, Prefetch ahead, Vec* __restrict out) const {
    const Run* x = static_cast<const Run*>(rows);
    const uint32_t* w = words(panel, 0);
    Vec zero{};
    asm("" : "+x"(zero));  // Or this becomes a slow string instruction.
    UNROLL for (int i = 0; i < 2 * R * P; ++i) out[i] = zero;
    for (int64_t run = 0; run < q.runs; ++run, x += R, w += BITS * PANEL, ahead.from += BITS * ahead.step) {
      _Pragma("GCC unroll 1") for (int p = 0; p < P; ++p) {
        Ints sums[R][2] = {};
        const int64_t on = p * apart;
        multiply_run<R, NEAR>(x, w + on * steps * PANEL, {ahead.from + on * panel_bytes, ahead.gap, ahead.step}, sums);
        asm("" : "+r"(x));  // Or the rows' scales are loaded early, and spilled.
        Vec scales[2], zeros[2];
        factors(panel + on, run, scales, zeros);
        UNROLL for (int v = 0; v < 2; ++v) {
          UNROLL for (int r = 0; r < R; ++r) {
            const Vec sum = D::total(sums[r][v]) * x[r].scale;
            Vec& result = out[(p * R + r) * 2 + v];
            result = fma(fma(-zeros[v], splat(x[r].total), sum), scales[v], result);
          }
        }
      }
    }
  }

  auto hold(int64_t panel) const {
    return [this, panel](auto r, const void* x, Prefetch ahead, Vec* out) {
      multiply<r.value, 1, false>(x, panel, 0, ahead, out);
    };
  }
};

}  // namespace
}  // namespace trireme
#endif
