// y = activation(x W' + bias) + residual, on packed weights.
//
// Each output is one accumulator that takes its inputs in order, whatever the tile's shape or
// thread. That is why a row's bits do not depend on the rows beside it.
#pragma once
#include "activation.h"
#include "pool.h"

namespace trireme {
namespace {

constexpr int PANEL = 2 * LANES;
constexpr int64_t LINE = 64;
constexpr int64_t ROW_BLOCK_BYTES = 384 << 10;  // Of packed rows, kept in L2 while the weights stream by.
constexpr int64_t PREFETCH_BYTES = 1024;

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

// Weights to fetch from memory while a tile computes: for each pair of inputs, a few lines that are
// `gap` bytes apart, and then `step` bytes further on.
struct Prefetch {
  const char* from;
  int64_t gap, step;
};

template <class W>
constexpr int LINES = ceil_div(2 * PANEL * sizeof(W), LINE);  // In a panel, for each pair of inputs.

// R packed rows times P panels. Prefetches into L1 if NEAR, else into L2.
template <int R, int P, bool NEAR, class X, class W>
NOINLINE void multiply_tile(const X* x, const W* w, int64_t depth, Prefetch ahead, Vec* out) {
  const int64_t stride = depth * PANEL;
  Vec sums[P][R][2] = {};
  for (const W* end = w + stride; w < end; x += R * CHUNK) {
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

NOINLINE void finish_tile(const Linear& m, int64_t panel, const Vec* sums, int64_t rows,
                          const float* residual, float* y) {
  Vec bias[2] = {};
  if (m.bias)
    for (int v = 0; v < 2; ++v) bias[v] = load(m.bias + panel * PANEL + v * LANES);
  const auto put = [&](int64_t row, int64_t column, Vec value) {
    const int64_t at = row * m.outputs + column, left = m.outputs - column;
    store(y + at, residual ? value + load(residual + at, left) : value, left);
  };
  for (int64_t r = 0; r < rows; ++r) {
    const Vec first = activate(m.activation, sums[2 * r] + bias[0]), second = sums[2 * r + 1] + bias[1];
    if (m.gated) {
      put(r, panel * LANES, first * second);
    } else {
      put(r, panel * PANEL, first);
      put(r, panel * PANEL + LANES, activate(m.activation, second));
    }
  }
}

// Lays rows out as [depth / CHUNK][rows][CHUNK], so that a tile reads them as one stream.
template <class X>
void pack_rows(const float* x, int64_t rows, int64_t inputs, int64_t depth, X* packed) {
  for (int64_t chunk = 0; chunk < depth; chunk += CHUNK)
    for (int64_t r = 0; r < rows; ++r)
      for (int64_t k = chunk; k < chunk + CHUNK; k += LANES, packed += LANES)
        store(packed, load(x + r * inputs + k, inputs - k));
}

template <class W>
struct Product {
  using X = typename Operand<W>::type;
  const Linear& m;
  const float* residual;
  float* y;
  int64_t rows;
  const int64_t depth = round_up(m.inputs, CHUNK), tiles = ceil_div(rows, ROWS);
  const int64_t panels = ceil_div(m.outputs, m.gated ? LANES : PANEL);
  X* const packed = static_cast<X*>(scratch(Scratch::rows, rows * depth * sizeof(X)));

  int64_t first_row(int64_t tile) const { return rows * tile / tiles; }
  const W* weights(int64_t panel) const { return static_cast<const W*>(m.weight) + panel * depth * PANEL; }

  // Few rows wait on memory, which serves a core faster in several streams than in one.
  template <int R>
  void stream_panels() const {
    constexpr int STREAMS = least(4, ROWS / R);
    const int64_t tasks = least(panels, round_up(ceil_div(panels, STREAMS), threads()));
    parallel_for(tasks, [&](int64_t task) {
      const int64_t first = panels * task / tasks, count = panels * (task + 1) / tasks - first;
      const Prefetch ahead{reinterpret_cast<const char*>(weights(first)) + PREFETCH_BYTES, LINE, 2 * PANEL * sizeof(W)};
      Vec sums[2 * ROWS];
      with_count<STREAMS>(count, [&](auto p) {
        multiply_tile<R, p.value, true>(packed, weights(first), depth, ahead, sums);
      });
      for (int64_t p = 0; p < count; ++p) finish_tile(m, first + p, sums + 2 * R * p, R, residual, y);
    });
  }

  // Many rows wait on arithmetic. A panel's tiles share out the fetching of the next panel.
  void reuse_panels() const {
    const int64_t blocks = ceil_div(tiles, most(4, ROW_BLOCK_BYTES / (ROWS * depth * sizeof(X))));
    parallel_for(blocks * panels, [&](int64_t task) {
      const int64_t block = task / panels, panel = task % panels;
      const int64_t begin = tiles * block / blocks, count = tiles * (block + 1) / blocks - begin;
      const int64_t gap = depth * PANEL * sizeof(W) / LINES<W>;  // Again in several streams.
      Prefetch ahead{reinterpret_cast<const char*>(weights(panel + 1)), gap, ceil_div(2 * gap, depth * count)};
      for (int64_t tile = begin; tile < begin + count; ++tile, ahead.from += ahead.step * depth / 2) {
        const int64_t row = first_row(tile), height = first_row(tile + 1) - row, at = row * m.outputs;
        Vec sums[2 * ROWS];
        with_count<ROWS>(height, [&](auto r) {
          multiply_tile<r.value, 1, false>(packed + row * depth, weights(panel), depth, ahead, sums);
        });
        finish_tile(m, panel, sums, height, residual ? residual + at : nullptr, y + at);
      }
    });
  }

  void run(const float* x) const {
    parallel_for(tiles, [&](int64_t tile) {
      const int64_t row = first_row(tile);
      pack_rows(x + row * m.inputs, first_row(tile + 1) - row, m.inputs, depth, packed + row * depth);
    });
    if (rows > ROWS / 2) return reuse_panels();
    with_count<ROWS / 2>(rows, [&](auto r) { stream_panels<r.value>(); });
  }
};

void linear(const Linear& m, const float* x, const float* residual, float* y, int64_t rows) {
  if (rows > 0) with_dtype(m.dtype, [&](auto w) { Product<decltype(w)>{m, residual, y, rows}.run(x); });
}

}  // namespace
}  // namespace trireme
