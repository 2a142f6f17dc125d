// y = activation(x W' + bias) + residual, on weights packed in panels.
//
// Each output is one accumulator that takes its inputs in order, whatever the tile's shape or
// thread. That is why a row's bits do not depend on the rows beside it.
#pragma once
#include "activation.h"
#include "formats.h"

namespace trireme {
namespace {

constexpr int64_t ROW_BLOCK_BYTES = 384 << 10;  // Of packed rows, kept in L2 while the weights stream by.
constexpr int64_t PREFETCH_BYTES = 4096;        // How far a thread fetches ahead, over all its streams.

// Overwrites the sums, which are [rows][2].
NOINLINE void finish_tile(const Linear& m, int64_t panel, Vec* sums, int64_t rows, const float* residual, float* y,
                          int64_t stride) {
  if (m.bias)
    for (int64_t i = 0; i < 2 * rows; ++i) sums[i] += load(m.bias + panel * PANEL + i % 2 * LANES);
  const auto put = [&](int64_t column, const auto& value_of_row) __attribute__((always_inline)) {
    const int64_t left = m.outputs - column;
    for (int64_t r = 0, at = column; r < rows; ++r, at += stride)
      store(y + at, residual ? value_of_row(r) + load(residual + at, left) : value_of_row(r), left);
  };
  if (m.gated) {
    activate_all(m.activation, sums, rows, 2);
    put(panel * LANES, [&](int64_t r) { return sums[2 * r] * sums[2 * r + 1]; });
  } else {
    activate_all(m.activation, sums, 2 * rows, 1);
    for (int v = 0; v < 2; ++v) put(panel * PANEL + v * LANES, [&](int64_t r) { return sums[2 * r + v]; });
  }
}

// One of `count` equal parts of a product's outputs, which one thread computes alone. A count of 0 is the whole
// product, on all threads.
struct Slice {
  int64_t index = 0, count = 0;
};

// Shares a product out among the threads. The format F packs up to F::TILE rows at a time, and
// multiplies them by several panels at once, or by one that it holds for many tiles.
template <class F>
struct Product {
  const Linear& m;
  const float* residual;
  float* y;
  int64_t stride;  // Between rows of y and of the residual.
  int64_t rows;
  Slice slice;
  const F f{m};
  const int64_t tiles = ceil_div(rows, F::TILE), all_panels = ceil_div(m.outputs, m.gated ? LANES : PANEL);
  const int64_t first_panel = slice.count ? all_panels * slice.index / slice.count : 0;
  const int64_t panels = slice.count ? all_panels * (slice.index + 1) / slice.count - first_panel : all_panels;
  char* const packed = static_cast<char*>(scratch(Scratch::rows, rows * f.row_bytes));

  template <class T>
  void for_tasks(int64_t count, const T& task) const {
    const auto call = [](const void* context, int64_t i) { (*static_cast<const T*>(context))(i); };
    (slice.count ? run_tasks_alone : run_tasks)(count, call, &task);
  }

  // The first tiles have one row more than the others.
  const int64_t least_height = rows / tiles, taller_tiles = rows % tiles;
  int64_t first_row(int64_t tile) const { return tile * least_height + least(tile, taller_tiles); }
  const char* weights(int64_t panel) const { return static_cast<const char*>(m.weight) + panel * f.panel_bytes; }

  // Few rows wait on memory, which serves a core faster in several streams than in one. A task's panels lie
  // apart, each just behind one of the next task's, so that the streams and their prefetching run on unbroken.
  template <int R>
  void stream_panels() const {
    constexpr int STREAMS = F::streams(R);
    const int64_t shares = slice.count ? 1 : threads(), apart = ceil_div(ceil_div(panels, shares), STREAMS);
    for_tasks(shares * apart, [&](int64_t task) {
      const int64_t share = task / apart, first = first_panel + panels * share / shares + task % apart;
      const int64_t count = ceil_div(first_panel + panels * (share + 1) / shares - first, apart);
      if (count == 0) return;
      const Prefetch ahead{weights(first) + PREFETCH_BYTES / STREAMS, LINE, f.panel_bytes / f.steps};
      Vec sums[2 * R * STREAMS];
      with_count<STREAMS>(count, [&](auto p) { f.template multiply<R, p.value>(packed, first, apart, ahead, sums); });
      for (int64_t p = 0; p < count; ++p) finish_tile(m, first + p * apart, sums + 2 * R * p, R, residual, y, stride);
    });
  }

  // A tile's rows lie too far apart for the processor to foresee, so finish_tile would wait for each.
  INLINE void prefetch_outputs(int64_t panel, int64_t at, int64_t height) const {
    const int64_t width = m.gated ? LANES : PANEL;
    for (int64_t r = 0; r < height; ++r, at += stride) {
      for (int64_t column = panel * width; column < (panel + 1) * width; column += LINE / sizeof(float)) {
        __builtin_prefetch(y + at + column, 1, 2);
        if (residual) __builtin_prefetch(residual + at + column, 0, 2);
      }
    }
  }

  // A panel's tiles share out the fetching of one panel's worth of weights, at an even pace.
  INLINE Prefetch prefetch_for_tiles(int64_t panel, int64_t count) const {
    if constexpr (PREFERS_ONE_STREAM && F::READS_AS_IT_GOES) {
      // The first tile reads a panel `count` times as fast as that, so it needs a head start.
      const int64_t step = ceil_div(f.panel_bytes, f.steps * count);
      return {weights(panel + 1) - f.panel_bytes / count + 2 * PREFETCH_BYTES, step / F::STEP_LINES, step};
    }
    const int64_t gap = f.panel_bytes / F::STEP_LINES;  // The next panel, again in several streams.
    return {weights(panel + 1), gap, ceil_div(gap, f.steps * count)};
  }

  // Many rows wait on arithmetic.
  void reuse_panels() const {
    const int64_t blocks = ceil_div(tiles, most(4, ROW_BLOCK_BYTES / (F::TILE * f.row_bytes)));
    for_tasks(blocks * panels, [&](int64_t task) {
      const int64_t block = task / panels, panel = first_panel + task % panels;
      const int64_t begin = tiles * block / blocks, count = tiles * (block + 1) / blocks - begin;
      Prefetch ahead = prefetch_for_tiles(panel, count);
      const auto multiply = f.hold(panel);
      for (int64_t tile = begin; tile < begin + count; ++tile, ahead.from += ahead.step * f.steps) {
        const int64_t row = first_row(tile), height = first_row(tile + 1) - row, at = row * stride;
        prefetch_outputs(panel, at, height);
        Vec sums[2 * F::TILE];
        with_count<F::TILE>(height, [&](auto r) { multiply(r, packed + row * f.row_bytes, ahead, sums); });
        finish_tile(m, panel, sums, height, residual ? residual + at : nullptr, y + at, stride);
      }
    });
  }

  void run(const float* x) const {
    for_tasks(tiles, [&](int64_t tile) {
      const int64_t row = first_row(tile);
      f.pack(x + row * m.inputs, first_row(tile + 1) - row, packed + row * f.row_bytes);
    });
    if (rows > F::FEW) return reuse_panels();
    with_count<F::FEW>(rows, [&](auto r) { stream_panels<r.value>(); });
  }
};

void linear(const Linear& m, const float* x, const float* residual, float* y, int64_t stride, int64_t rows,
            Slice slice = {}) {
  if (rows == 0) return;
  with_format(m, [&](auto format) {
    Product<typename decltype(format)::type>{m, residual, y, stride, rows, slice}.run(x);
  });
}

void Linear::run(const Call& call) const {
  linear(*this, call.inputs[0], call.inputs[1], call.output, call.output_width, call.rows);
}

}  // namespace
}  // namespace trireme
