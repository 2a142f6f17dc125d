// Tiles of a matrix product between quantized weights and inputs rounded to 8 bits.
//
// Each run of each row has a scale of its own, so a row still owes nothing to its neighbours. A
// run's integer sum is exact, and the runs are added in order.
#pragma once
#include "quantized.h"

#if defined(__AVX2__)
namespace trireme {
namespace {

struct RoundedRun {
  int8_t values[RUN];
  float scale, total;  // The second is the sum of what the values stand for.
};

INLINE RoundedRun round_run(const Vec (&inputs)[RUN / LANES]) {
  Vec largest{}, poison{};
  UNROLL for (const Vec& x : inputs) largest = maximum(largest, maximum(x, -x)), poison = fma(x, Vec{}, poison);
  const float bound = max_lanes(largest), factor = bound > 1e-30f ? 127 / bound : 0;
  RoundedRun run;
  Vec total = poison;  // NaN if an input is not finite, and else 0.
  UNROLL for (int v = 0; v < RUN / LANES; ++v) {
    constexpr float SHIFT = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
    const Vec shifted = fma(inputs[v], splat(factor), splat(SHIFT));
    total += shifted - SHIFT;
#if defined(__AVX512F__)
    const __m128i bytes = _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)shifted);
#else
    const __m256i low = _mm256_shuffle_epi8((__m256i)shifted, _mm256_set1_epi32(0x0c080400));
    const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
#endif
    std::memcpy(run.values + v * LANES, &bytes, LANES);
  }
  run.scale = bound * (1.f / 127);
  run.total = sum_lanes(total) * run.scale;
  return run;
}

// Sums, in each lane, the products of four codes and four inputs at a time.
template <int BITS>
struct Dot {
#if defined(__AVX512F__)
  static constexpr int OFFSET = 0;  // What is taken from each code.
  Bits codes;
  INLINE Dot(Bits codes) : codes(codes) {}
  INLINE Ints add(Ints sum, Bits inputs) const {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)inputs);
  }
  static INLINE Ints total(Ints sum) { return sum; }
#else
  // AVX2's products are added in pairs, in 16 bits. A whole run of 4-bit codes fits there. 8-bit codes
  // fit only once they are centred, and have given their signs to the inputs.
  static constexpr int OFFSET = BITS == 8 ? 128 : 0;
  __m256i signs, sizes;
  INLINE Dot(Bits codes) : signs((__m256i)(codes ^ 0x80808080)) {
    sizes = BITS == 8 ? _mm256_abs_epi8(signs) : (__m256i)codes;
  }
  static INLINE Ints pairs(__m256i halves) { return (Ints)_mm256_madd_epi16(halves, _mm256_set1_epi16(1)); }
  INLINE Ints add(Ints sum, Bits inputs) const {
    if (BITS == 4) sum = (Ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16(sizes, (__m256i)inputs));
    if (BITS == 8) sum += pairs(_mm256_maddubs_epi16(sizes, _mm256_sign_epi8((__m256i)inputs, signs)));
    asm("" : "+x"(sum));  // Or the compiler reorders the additions, and runs out of registers.
    return sum;
  }
  static INLINE Ints total(Ints sum) { return BITS == 4 ? pairs((__m256i)sum) : sum; }
#endif
};

template <int BITS>
struct Integer : Codes {
  static constexpr int TILE = LANES / 2, FEW = 4;
  static constexpr int streams(int) { return 4; }

  const int64_t row_bytes = q.runs * sizeof(RoundedRun);

  Integer(const Linear& m) : Codes{m} {}

  // As [runs][rows].
  void pack(const float* x, int64_t rows, void* to) const {
    for (int64_t run = 0; run < q.runs; ++run) {
      for (int64_t r = 0; r < rows; ++r) {
        Vec inputs[RUN / LANES];
        gather(x + r * m.inputs, run, inputs);
        static_cast<RoundedRun*>(to)[run * rows + r] = round_run(inputs);
      }
    }
  }

  template <int R, bool NEAR>
  INLINE void multiply_run(const RoundedRun* x, const uint32_t* w, Prefetch ahead, Ints (&sums)[R][2]) const {
    UNROLL for (int word = 0; word < BITS; ++word) {
      UNROLL for (int line = 0; line < STEP_LINES; ++line)
        __builtin_prefetch(ahead.from + word * ahead.step + line * ahead.gap, 0, NEAR ? 3 : 2);
      UNROLL for (int shift = 0; shift < 8; shift += BITS) {
        constexpr uint32_t MASK = BITS == 8 ? 0xffffffff : 0x0f0f0f0f;
        const uint32_t* at = w + word * PANEL;
        const Dot<BITS> dots[2] = {read<Bits>(at) >> shift & MASK, read<Bits>(at + LANES) >> shift & MASK};
        UNROLL for (int r = 0; r < R; ++r) {
          const Bits inputs = Bits{} + read<uint32_t>(x[r].values + 4 * word + (shift ? RUN / 2 : 0));
          UNROLL for (int v = 0; v < 2; ++v) sums[r][v] = dots[v].add(sums[r][v], inputs);
        }
      }
    }
  }

  template <int R, int P, bool NEAR = true>
  NOINLINE void multiply(const void* rows, int64_t panel, Prefetch ahead, Vec* __restrict out) const {
    const RoundedRun* x = static_cast<const RoundedRun*>(rows);
    const uint32_t* w = words(panel, 0);
    for (int i = 0; i < 2 * R * P; ++i) out[i] = Vec{};
    for (int64_t run = 0; run < q.runs; ++run, x += R, w += BITS * PANEL, ahead.from += BITS * ahead.step) {
      _Pragma("GCC unroll 1") for (int p = 0; p < P; ++p) {
        Ints sums[R][2] = {};
        multiply_run<R, NEAR>(x, w + p * steps * PANEL, {ahead.from + p * panel_bytes, ahead.gap, ahead.step}, sums);
        Vec scales[2], zeros[2];
        factors(panel + p, run, scales, zeros);
        UNROLL for (int v = 0; v < 2; ++v) {
          const Vec shift = float(Dot<BITS>::OFFSET) - zeros[v];
          UNROLL for (int r = 0; r < R; ++r) {
            const Vec sum = __builtin_convertvector(Dot<BITS>::total(sums[r][v]), Vec) * x[r].scale;
            Vec& result = out[(p * R + r) * 2 + v];
            result = fma(fma(shift, splat(x[r].total), sum), scales[v], result);
          }
        }
      }
    }
  }

  auto hold(int64_t panel) const {
    return [this, panel](auto r, const void* x, Prefetch ahead, Vec* out) {
      multiply<r.value, 1, false>(x, panel, ahead, out);
    };
  }
};

}  // namespace
}  // namespace trireme
#endif
