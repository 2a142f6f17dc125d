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
    if (!q.columns) {
      UNROLL for (int v = 0; v < RUN / LANES; ++v) to[v] = load(row + first + v * LANES, m.inputs - first - v * LANES);
      return;
    }
    float values[RUN];
    for (int k = 0; k < RUN; ++k) values[k] = q.columns[first + k] < m.inputs ? row[q.columns[first + k]] : 0;
    std::memcpy(to, values, sizeof values);
  }
};

// Only the low four bits of each code count.
INLINE Vec look_up(const float* book, Bits codes) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)codes, load(book));
#elif defined(__AVX2__)
  const auto half = [&](const float* from) { return _mm256_permutevar8x32_ps(load(from), (__m256i)codes); };
  return _mm256_blendv_ps(half(book), half(book + 8), (Vec)(codes << 28));
#else
  Vec values;
  for (int i = 0; i < LANES; ++i) values[i] = book[codes[i] & 15];
  return values;
#endif
}

struct Widened : Codes {
  static constexpr int TILE = ROWS, FEW = ROWS / 2;
  static constexpr int streams(int) { return 2; }

  const int64_t depth = q.runs * RUN, row_bytes = depth * sizeof(float);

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

  // Writes one run of a panel as [RUN][PANEL] floats.
  NOINLINE void widen(int64_t panel, int64_t run, float* to) const {
    Vec scales[2], zeros[2];
    factors(panel, run, scales, zeros);
    const uint32_t* from = words(panel, run);
    const auto each_code = [&](auto bits, const auto& level) __attribute__((always_inline)) {
      for (int word = 0; word < bits.value; ++word) {
        UNROLL for (int v = 0; v < 2; ++v) {
          const Bits codes = read<Bits>(from + word * PANEL + v * LANES);
          UNROLL for (int shift = 0; shift < 32; shift += bits.value) {
            const int input = 4 * word + shift / 8 + (shift % 8 ? RUN / 2 : 0);
            store(to + input * PANEL + v * LANES, level(codes >> shift, v) * scales[v]);
          }
        }
      }
    };
    const auto number = [&](Bits code, int v) { return __builtin_convertvector((Ints)code, Vec) - zeros[v]; };
    if (const float* book = q.book) return each_code(Count<4>{}, [&](Bits code, int) { return look_up(book, code); });
    if (q.bits == 4) return each_code(Count<4>{}, [&](Bits code, int v) { return number(code & 15, v); });
    each_code(Count<8>{}, [&](Bits code, int v) { return number(code & 255, v); });
  }

  template <int R, int P>
  NOINLINE void multiply(const void* rows, int64_t panel, Prefetch ahead, Vec* out) const {
    const float* x = static_cast<const float*>(rows);
    alignas(64) float weights[P][RUN * PANEL];
    Vec sums[P][R][2] = {};
    for (int64_t run = 0; run < q.runs; ++run, x += R * RUN, ahead.from += q.bits * ahead.step) {
      for (int p = 0; p < P; ++p) {
        for (int64_t byte = 0; byte < q.bits * ahead.step; byte += LINE)
          __builtin_prefetch(ahead.from + p * panel_bytes + byte);
        widen(panel + p, run, weights[p]);
      }
      UNROLL for (int k = 0; k < RUN; k += 2)
        UNROLL for (int p = 0; p < P; ++p)
          multiply_pair<R>(x + (k - k % CHUNK) * R + k % CHUNK, weights[p] + k * PANEL, sums[p]);
    }
    std::memcpy(out, sums, sizeof sums);
  }

  const float* widen_panel(int64_t panel) const {
    float* weights = static_cast<float*>(scratch(Scratch::panel, depth * PANEL * sizeof(float)));
    for (int64_t run = 0; run < q.runs; ++run) widen(panel, run, weights + run * RUN * PANEL);
    return weights;
  }

  auto hold(int64_t panel) const {
    return [this, weights = widen_panel(panel)](auto r, const void* x, Prefetch ahead, Vec* out) {
      ahead.step = ahead.step * steps / (depth / 2);
      multiply_tile<r.value, 1, false>(static_cast<const float*>(x), weights, depth, ahead, out);
    };
  }
};

}  // namespace
}  // namespace trireme
