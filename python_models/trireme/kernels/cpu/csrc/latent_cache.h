// What latent attention and its indexer share: a cache of one row for each token, and the product with such rows.
//
// All heads read the same rows. So each lane of a vector holds one query, and a row's numbers are broadcast to all
// of them. No lane affects another, and a query's bits do not depend on the queries beside it.
//
// Products take 32-bit words. A word is a float32, or a pair of bfloat16s where the cache has those and the processor
// multiplies pairs. That halves the instructions, which matters as a latent is several times as wide as a head.
#pragma once
#include "pool.h"
#include "simd.h"

namespace trireme {
namespace {

constexpr int QUERY_LANES = 2 * LANES;  // The most queries that are computed together.
constexpr int LATENT_SPAN = 96;         // Rows that are multiplied at a time. It is even, and a multiple of every ROWS.
#if defined(__AVX512BF16__)
constexpr bool CAN_PAIR = true;
#else
constexpr bool CAN_PAIR = false;
#endif

// A block is [BLOCK][width].
struct RowCache {
  void* blocks;
  int64_t block_stride, width;  // In elements.
  Dtype dtype;
  OPERANDS(blocks, block_stride, width, dtype)

  bool paired() const { return CAN_PAIR && dtype == Dtype::bfloat16; }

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

template <class T>
T* scratch_of(Scratch kind, int64_t count) {
  return static_cast<T*>(scratch(kind, count * sizeof(T)));
}

// Rounds [depth][V] vectors to bfloat16, and joins each two neighbours along the depth into one.
template <int V>
void pair_up(Vec* vectors, int64_t depth) {
  const auto rounded = [&](int64_t i) {
    const Bits bits = i < depth * V ? (Bits)vectors[i] : Bits{};
    return bits + 0x7fff + (bits >> 16 & 1);
  };
  for (int64_t k = 0; k < depth; k += 2)
    for (int v = 0; v < V; ++v)
      vectors[k / 2 * V + v] = (Vec)(rounded(k * V + v) >> 16 | (rounded((k + 1) * V + v) & 0xffff0000));
}

template <bool PAIRED>
INLINE Vec multiply_add(Bits a, Vec b, Vec sum) {
#if defined(__AVX512BF16__)
  if constexpr (PAIRED) return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
  return fma((Vec)a, b, sum);
}

// out[r] = the sum over k of a[r * row_step + k * depth_step] * b[k], where b[k] and out[r] are V vectors each.
template <int R, int V, bool PAIRED>
NOINLINE void broadcast_tile(const float* a, int64_t row_step, int64_t depth_step, int64_t depth, const Vec* b, Vec* out) {
  Vec sums[R][V] = {};
  for (const Vec* end = b + depth * V; b < end; a += depth_step, b += V) {
    UNROLL for (int r = 0; r < R; ++r) {
      const Bits word = Bits{} + read<uint32_t>(a + r * row_step);
      UNROLL for (int v = 0; v < V; ++v) sums[r][v] = multiply_add<PAIRED>(word, b[v], sums[r][v]);
    }
  }
  UNROLL for (int r = 0; r < R; ++r)
    UNROLL for (int v = 0; v < V; ++v) out[r * V + v] = sums[r][v];
}

// Up to LATENT_SPAN rows of one sequence, copied out of the cache as words.
struct RowSpan {
  const RowCache& cache;
  const int64_t count;
  const int64_t padded_width = round_up(cache.width, 2 * LANES);
  const int64_t stride = cache.paired() ? padded_width / 2 : padded_width;  // In words.
  float* const words = scratch_of<float>(Scratch::panel, LATENT_SPAN * padded_width);

  // The rows are at the positions `first` and onwards, or else at those that `listed` has from there on.
  RowSpan(const RowCache& cache, const int32_t* table, const float* listed, int64_t first, int64_t count)
      : cache(cache), count(count) {
    with_dtype(cache.dtype, [&](auto t) {
      const auto source = [&](int64_t i) {
        const int64_t position = listed ? int64_t(listed[first + i]) : first + i;
        return cache.row<decltype(t)>(table[position / BLOCK], position % BLOCK);
      };
      for (int64_t i = 0; i < count; ++i) copy_row(source(i), source(least(i + 4, count - 1)), words + i * stride);
    });
  }

  // out[t] = row t . queries. The queries are [width][V] vectors, and have been through pair_up if the cache is paired.
  template <int V>
  void score(const Vec* queries, Vec* out) const {
    multiply<V>(words, count, stride, 1, cache.width, queries, out);
  }

  // out[d] = the sum over the rows of row t's column d * weights[t], for the first `columns`. Overwrites the weights.
  template <int V>
  void sum(int64_t columns, Vec* weights, Vec* out) const {
    if (!cache.paired()) return multiply<V>(words, columns, 1, stride, count, weights, out);
    pair_up<V>(weights, count);
    multiply<V>(pair_rows(columns), columns, 1, padded_width, count, weights, out);
  }

 private:
  // Fetches a later row meanwhile.
  template <class T>
  void copy_row(const T* from, const T* later, float* to) const {
    constexpr bool PAIRED = CAN_PAIR && __is_same(T, BFloat16);
    constexpr int STEP = PAIRED ? 2 * LANES : LANES;  // Numbers in a vector of words.
    const auto words_at = [](const T* numbers) { return PAIRED ? read<Vec>(numbers) : load(numbers); };
    const int64_t width = cache.width;
    int64_t d = 0;
    for (; d + STEP <= width; d += STEP, to += LANES) {
      __builtin_prefetch(later + d, 0, 2);
      store(to, words_at(from + d));
    }
    if (d == width) return;
    T last[2 * LANES] = {};
    std::memcpy(last, from + d, (width - d) * sizeof(T));
    store(to, words_at(last));
  }

  // The rows again, as [count / 2][padded_width] words that each hold one column of two neighbouring rows.
  const float* pair_rows(int64_t columns) const {
    float* const pairs = words + LATENT_SPAN * stride;
    for (int64_t t = 0; t < count; t += 2)
      for (int64_t d = 0; d < columns; d += LANES) {
        const float* first = words + t * stride + d / 2;
        const Bits second = t + 1 < count ? widen(first + stride) << 16 : Bits{};
        store(pairs + t / 2 * padded_width + d, (Vec)(widen(first) | second));
      }
    return pairs;
  }

  // As broadcast_tile, for any number of rows. `depth` counts numbers, and the steps count words.
  template <int V>
  void multiply(const float* a, int64_t rows, int64_t row_step, int64_t depth_step, int64_t depth, const Vec* b, Vec* out) const {
    for (int64_t row = 0; row < rows; row += ROWS, a += ROWS * row_step, out += ROWS * V)
      with_count<ROWS>(rows - row, [&](auto r) {
        if (cache.paired()) return broadcast_tile<r.value, V, CAN_PAIR>(a, row_step, depth_step, ceil_div(depth, 2), b, out);
        broadcast_tile<r.value, V, false>(a, row_step, depth_step, depth, b, out);
      });
  }
};

}  // namespace
}  // namespace trireme
