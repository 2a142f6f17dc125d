// The indexer over groups of keys: it scores one compressed key for each group, and lists the best groups.
// kernels/sparse.py has the rules.
#pragma once
#include "cache.h"
#include "indexer.h"
#include "rows.h"

namespace trireme {
namespace {

// Takes the queries, the keys and a batch.
struct GroupIndexer {
  void *keys, *compressed, *angles;
  int64_t block_stride;  // Of all three, in elements.
  Dtype dtype;
  int64_t heads, head_dim, top_k, group_size;
  const float* norm;
  float norm_eps;
  OPERANDS(keys, compressed, angles, block_stride, dtype, heads, head_dim, top_k, group_size, norm, norm_eps)

  static constexpr int64_t GROUPS_PER_TASK = 512;

  RowCache rows_of(void* blocks, int64_t width) const { return {blocks, block_stride, width, dtype}; }
  int64_t complete_groups(const Token& token) const { return (token.position + 1) / group_size; }

  // The slot of the row that a group keeps with its token at this position.
  int64_t group_slot(const Token& token, int64_t position) const {
    return int64_t(token.table[position / BLOCK]) * BLOCK + position % BLOCK / group_size;
  }

  template <class T>
  const T* group_row(const RowCache& cache, const Token& token, int64_t position) const {
    return cache.row<T>(token.table[position / BLOCK], position % BLOCK / group_size);
  }

  void cache_token(const Call& call, int64_t row) const {
    const Batch& b = *call.batch;
    const Token token(b, row);
    rows_of(keys, head_dim).write(b.slots[row], call.inputs[1] + row * head_dim);
    if (token.position % group_size) return;
    float* both = scratch_of<float>(Scratch::rows, 2 * b.pairs);
    std::memcpy(both, b.cos + row * b.pairs, b.pairs * sizeof(float));
    std::memcpy(both + b.pairs, b.sin + row * b.pairs, b.pairs * sizeof(float));
    rows_of(angles, 2 * b.pairs).write(group_slot(token, token.position), both);
  }

  // The group that this token ends. All is read from the cache, so it does not matter which step brought it.
  template <class T>
  void compress(const Token& last, int64_t pairs) const {
    const int64_t first = last.position + 1 - group_size;
    float *key = scratch_of<float>(Scratch::rows, head_dim + 2 * pairs), *cos = key + head_dim;
    for (int64_t d = 0; d < head_dim; d += LANES) {
      Vec sum{};
      for (int64_t position = first; position <= last.position; ++position) {
        const T* member = rows_of(keys, head_dim).row<T>(last.table[position / BLOCK], position % BLOCK);
        sum += load_first(member + d, head_dim - d);
      }
      store(key + d, sum / float(group_size), head_dim - d);
    }
    norm_row({norm, nullptr, head_dim, norm_eps, false}, key, nullptr, key);
    widen_row(group_row<T>(rows_of(angles, 2 * pairs), last, first), 2 * pairs, cos);
    rotate(key, cos, cos + pairs, pairs);
    rows_of(compressed, head_dim).write(group_slot(last, last.position), key);
  }

  // Scores up to GROUPS_PER_TASK of one token's groups, from `first` on.
  template <class T>
  void score(const Call& call, int64_t row, const Token& token, int64_t first, uint32_t* scores) const {
    const int64_t stride = round_up(head_dim, LANES), end = least(first + GROUPS_PER_TASK, complete_groups(token));
    float* queries = scratch_of<float>(Scratch::rows, heads * stride);
    std::memset(queries, 0, heads * stride * sizeof(float));
    for (int64_t head = 0; head < heads; ++head)
      copy_rotated(*call.batch, row, false, call.inputs[0] + (row * heads + head) * head_dim, head_dim, queries + head * stride, 1);
    const auto key_of = [&](int64_t group) {
      return group_row<T>(rows_of(compressed, head_dim), token, (group + 1) * group_size - 1);
    };
    constexpr int TILE = 4;
    for (int64_t group = first; group < end; ++group) {
      prefetch_row(key_of(least(group + 4, end - 1)), head_dim);
      const T* key = key_of(group);
      float sum = 0;
      for (int64_t head = 0; head < heads; head += TILE) {
        float products[TILE] = {};
        with_count<TILE>(heads - head, [&](auto r) { dot_row<r.value>(queries + head * stride, stride, key, head_dim, products, 1); });
        for (float product : products) sum += product > 0 ? product : 0;
      }
      scores[group] = sortable(sum);
    }
  }

  void run(const Call& call) const {
    const Batch& b = *call.batch;
    parallel_for(call.rows, [&](int64_t row) { cache_token(call, row); });
    parallel_for(call.rows, [&](int64_t row) {
      const Token token(b, row);
      if ((token.position + 1) % group_size == 0) with_dtype(dtype, [&](auto t) { compress<decltype(t)>(token, b.pairs); });
    });

    const auto score_some = [&](int64_t row, const Token& token, int64_t first, uint32_t* scores) {
      with_dtype(dtype, [&](auto t) { score<decltype(t)>(call, row, token, first, scores); });
    };
    choose_best(call, top_k, group_size, GROUPS_PER_TASK, score_some);
  }
};

}  // namespace
}  // namespace trireme
