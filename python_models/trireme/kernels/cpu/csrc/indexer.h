// The indexer of sparse attention: it scores all of a token's keys, and lists the positions of the best.
#pragma once
#include "latent_cache.h"

namespace trireme {
namespace {

// An integer that sorts as the score does.
INLINE uint32_t sortable(float score) {
  const float unsigned_zero = score + 0.f;
  const uint32_t bits = read<uint32_t>(&unsigned_zero);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// Lists the positions of the `top_k` highest of `count` scores, in rising order. Of equal ones, the earlier win.
void list_best(const uint32_t* scores, int64_t count, int64_t top_k, float* positions) {
  // Finds the lowest chosen score a byte at a time, and how many of the scores that equal it are chosen.
  uint32_t lowest = 0, known = 0;
  int64_t ties = top_k;
  for (int shift = 24; shift >= 0; shift -= 8) {
    int32_t counts[256] = {};
    for (int64_t i = 0; i < count; ++i)
      if ((scores[i] & known) == lowest) ++counts[scores[i] >> shift & 255];
    uint32_t byte = 255;
    for (; counts[byte] < ties; --byte) ties -= counts[byte];
    lowest |= byte << shift;
    known |= 255u << shift;
  }
  for (int64_t i = 0; i < count; ++i)
    if (scores[i] > lowest || (scores[i] == lowest && ties-- > 0)) *positions++ = i;
}

// Lists each token's top_k best groups of keys in the output, and then -1 if it has fewer. A group may be one key.
// score(row, token, first, scores) scores up to `per_task` of a token's complete groups, from `first` on.
template <class F>
void choose_best(const Call& call, int64_t top_k, int64_t group_size, int64_t per_task, const F& score) {
  const Batch& b = *call.batch;
  const auto groups_of = [&](const Token& token) { return (token.position + 1) / group_size; };
  int64_t longest = 1;  // In groups.
  for (int64_t sequence = 0; sequence < b.sequences; ++sequence) longest = most(longest, b.lengths[sequence] / group_size);
  // Some tokens at a time, to bound their scores' memory.
  const int64_t round = least(call.rows, 8 * threads()), parts = ceil_div(longest, per_task);
  uint32_t* scores = scratch_of<uint32_t>(Scratch::partials, round * longest);
  for (int64_t first_row = 0; first_row < call.rows; first_row += round) {
    const int64_t rows = least(round, call.rows - first_row);
    parallel_for(rows * parts, [&](int64_t task) {
      const int64_t i = task / parts, first = task % parts * per_task;
      const Token token(b, first_row + i);
      if (groups_of(token) > most(top_k, first)) score(first_row + i, token, first, scores + i * longest);
    });
    parallel_for(rows, [&](int64_t i) {
      const int64_t groups = groups_of(Token(b, first_row + i));
      float* const chosen = call.output + (first_row + i) * top_k;
      if (groups > top_k) return list_best(scores + i * longest, groups, top_k, chosen);
      for (int64_t place = 0; place < top_k; ++place) chosen[place] = place < groups ? place : -1;
    });
  }
}

// Takes the queries, the keys, the heads' weights and a batch.
struct Indexer {
  RowCache cache;
  int64_t heads, top_k;
  bool interleaved;
  OPERANDS(cache, heads, top_k, interleaved)

  static constexpr int64_t KEYS_PER_TASK = 16 * LATENT_SPAN;

  // Scores up to KEYS_PER_TASK of one token's keys, from `first` on.
  void score(const Call& call, int64_t row, const Token& token, int64_t first, uint32_t* scores) const {
    const int64_t size = cache.width, tiles = ceil_div(heads, QUERY_LANES);
    Vec* queries = scratch_of<Vec>(Scratch::rows, tiles * size * 2);  // [tiles][size][2]
    std::memset(queries, 0, tiles * size * 2 * sizeof(Vec));
    for (int64_t head = 0; head < heads; ++head) {
      float* lane = reinterpret_cast<float*>(queries + head / QUERY_LANES * size * 2) + head % QUERY_LANES;
      copy_rotated(*call.batch, row, interleaved, call.inputs[0] + (row * heads + head) * size, size, lane, QUERY_LANES);
    }
    for (int64_t tile = 0; tile < tiles && cache.paired(); ++tile) pair_up<2>(queries + tile * size * 2, size);
    const float* weights = call.inputs[2] + row * heads;
    const int64_t end = least(first + KEYS_PER_TASK, token.position + 1);
    for (int64_t start = first; start < end; start += LATENT_SPAN) {
      const int64_t count = least(LATENT_SPAN, end - start);
      const RowSpan keys(cache, token.table, nullptr, start, count);
      Vec products[LATENT_SPAN * 2], sums[LATENT_SPAN] = {};
      for (int64_t tile = 0; tile < tiles; ++tile) {
        keys.score<2>(queries + tile * size * 2, products);
        for (int v = 0; v < 2; ++v) {
          const int64_t head = tile * QUERY_LANES + v * LANES;
          const Vec weight = load(weights + head, heads - head);
          for (int64_t t = 0; t < count; ++t) sums[t] = fma(maximum(products[t * 2 + v], Vec{}), weight, sums[t]);
        }
      }
      for (int64_t t = 0; t < count; ++t) scores[start + t] = sortable(sum_lanes(sums[t]));
    }
  }

  void run(const Call& call) const {
    const Batch& b = *call.batch;
    parallel_for(call.rows, [&](int64_t row) {
      float* key = scratch_of<float>(Scratch::rows, cache.width);
      copy_rotated(b, row, interleaved, call.inputs[1] + row * cache.width, cache.width, key, 1);
      cache.write(b.slots[row], key);
    });

    choose_best(call, top_k, 1, KEYS_PER_TASK, [&](int64_t row, const Token& token, int64_t first, uint32_t* scores) {
      score(call, row, token, first, scores);
    });
  }
};

}  // namespace
}  // namespace trireme
