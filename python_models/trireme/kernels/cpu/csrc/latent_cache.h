// What latent attention and its indexer share: a cache of one row for each token, and the product with such rows.
//
// All heads read the same rows. So each lane of a vector holds one query, and a row's numbers are broadcast to all
// of them. No lane affects another, and a query's bits do not depend on the queries beside it.
#pragma once
#include "pool.h"
#include "simd.h"

namespace trireme {
namespace {

constexpr int QUERY_LANES = 2 * LANES;  // The most queries that are computed together.
constexpr int LATENT_SPAN = 96;         // Rows that are widened to float32 at a time. A multiple of every ROWS.

// A block is [BLOCK][width].
struct RowCache {
  void* blocks;
  int64_t block_stride, width;  // In elements.
  Dtype dtype;
  OPERANDS(blocks, block_stride, width, dtype)

  template <class T>
  T* row(int64_t block, int64_t offset) const {
    return static_cast<T*>(blocks) + block * block_stride + offset * width;
  }

  void write(int64_t slot, const float* values) const {
    with_dtype(dtype, [&](auto t) {
      using T = decltype(t);
      for (int64_t d = 0; d < width; d += LANES) {
        T narrowed[LANES];
        store(narrowed, load(values + d, width - d));
        std::memcpy(row<T>(slot / BLOCK, slot % BLOCK) + d, narrowed, least(LANES, width - d) * sizeof(T));
      }
    });
  }

  int64_t widened_width() const { return round_up(width, LANES); }

  // Copies `count` rows of one sequence out as float32. They are at the positions `first` and onwards, or else at
  // those that `listed` has from there on.
  NOINLINE void widen(const int32_t* table, const float* listed, int64_t first, int64_t count, float* to) const {
    with_dtype(dtype, [&](auto t) {
      using T = decltype(t);
      const auto source = [&](int64_t i) {
        const int64_t position = listed ? int64_t(listed[first + i]) : first + i;
        return row<T>(table[position / BLOCK], position % BLOCK);
      };
      const int64_t size = width, stride = widened_width();
      for (int64_t i = 0; i < count; ++i) {
        const T *from = source(i), *later = source(least(i + 4, count - 1));
        int64_t d = 0;
        for (; d + LANES <= size; d += LANES) {
          __builtin_prefetch(later + d, 0, 2);
          store(to + i * stride + d, load(from + d));
        }
        if (d == size) continue;
        T last[LANES] = {};
        std::memcpy(last, from + d, (size - d) * sizeof(T));
        store(to + i * stride + d, load(last));
      }
    });
  }
};

// One of the step's tokens.
struct Token {
  int64_t position;
  const int32_t* table;  // Its sequence's blocks.

  Token(const Batch& b, int64_t row) {
    int64_t sequence = 0;
    for (int64_t after = b.sequences; after - sequence > 1;) {
      const int64_t middle = (sequence + after) / 2;
      (b.query_starts[middle] <= row ? sequence : after) = middle;
    }
    position = b.lengths[sequence] - (b.query_starts[sequence + 1] - row);
    table = b.block_tables + sequence * b.table_width;
  }
};

// Copies `size` numbers to every stride-th place of `to`, and turns the first ones by the angles of this row.
// Each pair comes out as i and i + pairs.
void copy_rotated(const Batch& b, int64_t row, bool interleaved, const float* x, int64_t size, float* to, int64_t stride) {
  const float *cos = b.cos + row * b.pairs, *sin = b.sin + row * b.pairs;
  for (int64_t i = 0; i < b.pairs; ++i) {
    const float first = x[interleaved ? 2 * i : i], second = x[interleaved ? 2 * i + 1 : i + b.pairs];
    to[i * stride] = first * cos[i] - second * sin[i];
    to[(i + b.pairs) * stride] = second * cos[i] + first * sin[i];
  }
  for (int64_t d = 2 * b.pairs; d < size; ++d) to[d * stride] = x[d];
}

// out[r] = the sum over k of a[r * row_step + k * depth_step] * b[k], where b[k] and out[r] are V vectors each.
template <int R, int V>
NOINLINE void broadcast_tile(const float* a, int64_t row_step, int64_t depth_step, int64_t depth, const Vec* b, Vec* out) {
  Vec sums[R][V] = {};
  for (const Vec* end = b + depth * V; b < end; a += depth_step, b += V) {
    UNROLL for (int r = 0; r < R; ++r) {
      const Vec number = splat(a[r * row_step]);
      UNROLL for (int v = 0; v < V; ++v) sums[r][v] = fma(number, b[v], sums[r][v]);
    }
  }
  UNROLL for (int r = 0; r < R; ++r)
    UNROLL for (int v = 0; v < V; ++v) out[r * V + v] = sums[r][v];
}

// out[t] = rows[t] . queries, for each of `count` rows. The queries are [depth][V] vectors.
template <int V>
void score_rows(const float* rows, int64_t stride, int64_t count, int64_t depth, const Vec* queries, Vec* out) {
  for (int64_t t = 0; t < count; t += ROWS)
    with_count<ROWS>(count - t, [&](auto r) {
      broadcast_tile<r.value, V>(rows + t * stride, stride, 1, depth, queries, out + t * V);
    });
}

// out[d] = the sum over the rows of rows[t][d] * weights[t], for each of their first `columns` columns.
template <int V>
void sum_rows(const float* rows, int64_t stride, int64_t count, int64_t columns, const Vec* weights, Vec* out) {
  for (int64_t d = 0; d < columns; d += ROWS)
    with_count<ROWS>(columns - d, [&](auto r) {
      broadcast_tile<r.value, V>(rows + d, 1, stride, count, weights, out + d * V);
    });
}

template <class T>
T* scratch_of(Scratch kind, int64_t count) {
  return static_cast<T*>(scratch(kind, count * sizeof(T)));
}

}  // namespace
}  // namespace trireme
