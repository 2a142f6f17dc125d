// Attention straight over the paged cache, with an online softmax.
//
// Keys are cut into spans at fixed absolute positions. A query takes a softmax of each span alone
// and merges these in order. So its bits are the same in a prompt's chunk or in a decode step, and
// whether one thread walks the spans or several share them.
//
// In sparse attention a token has a list of keys: those of its chosen groups, and then those of its
// unfinished group. Spans are then cut from that list, and no other key is read.
#pragma once
#include "cache.h"
#include "rows.h"

namespace trireme {
namespace {

constexpr int SPAN = 4 * BLOCK;

// Up to ROWS queries of one sequence that read the same KV head. Query i of a sequence is head
// i % group of that KV head's group, for the sequence's new token i / group.
struct Queries {
  int32_t sequence, kv_head, first, count;
  int32_t first_span, spans;  // Those that any of them sees.
  int64_t partials;  // Where its spans' results start, when threads share them.
};

// A softmax over some keys: their values' weighted sum, then the highest score and the weights' sum.
struct Partial {
  static int64_t floats(int64_t width) { return width + CHUNK; }
  float* values;
  int64_t width;
  float& highest() const { return values[width]; }
  float& total() const { return values[width + 1]; }
};

// scores[r][t] = q[r] . keys[t] for N blocks, side by side so that they arrive from memory in N
// streams; q is [head_dim][R].
template <int R, int N, class T>
INLINE void score_blocks(const float* q, const T* const* keys, int64_t head_dim, float* scores) {
  for (int t = 0; t < BLOCK; t += 2 * LANES) {
    Vec sums[N][R][2] = {};
    for (int64_t d = 0; d < head_dim; ++d) {
      UNROLL for (int n = 0; n < N; ++n) {
        const T* row = keys[n] + d * BLOCK + t;
        UNROLL for (size_t byte = 0; byte < 2 * LANES * sizeof(T); byte += 64) {
          __builtin_prefetch(reinterpret_cast<const char*>(row) + byte + 512, 0, 3);
          __builtin_prefetch(reinterpret_cast<const char*>(row + head_dim * BLOCK) + byte, 0, 2);  // The values.
        }
        const Vec k[2] = {load(row), load(row + LANES)};
        UNROLL for (int r = 0; r < R; ++r)
          UNROLL for (int v = 0; v < 2; ++v) sums[n][r][v] = fma(splat(q[d * R + r]), k[v], sums[n][r][v]);
      }
    }
    UNROLL for (int n = 0; n < N; ++n)
      UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < 2; ++v) store(scores + r * SPAN + n * BLOCK + t + v * LANES, sums[n][r][v]);
  }
}

// Turns one query's `count` scores into weights, which are zero outside [from, to).
INLINE void weigh(float* scores, int32_t from, int32_t to, int32_t count, float softcap, const float* bias,
                  Partial partial) {
  Vec highest = splat(-INF), total{};
  for (int32_t t = 0; t < count; t += LANES) {
    Vec score = load(scores + t);
    if (softcap) score = softcap * (1.f - 2.f / (exp(score * (2.f / softcap)) + 1.f));  // tanh
    if (bias) score += load(bias + t, count - t);
    score = (lane_numbers() >= from - t) & (lane_numbers() < to - t) ? score : splat(-INF);
    store(scores + t, score);
    highest = maximum(highest, score);
  }
  partial.highest() = max_lanes(highest);
  for (int32_t t = 0; t < count; t += LANES) {
    const Vec weight = exp(load(scores + t) - partial.highest());
    store(scores + t, weight);
    total += weight;
  }
  partial.total() = sum_lanes(total);
}

// V vectors of each query's weighted sum of values, from dimension d on.
template <int R, int V, class T>
INLINE void sum_values(const float* weights, const T* const* blocks, int64_t count, int64_t d, int64_t width,
                       float* partials) {
  Vec sums[R][V] = {};
  for (int64_t first = 0; first < count; first += BLOCK) {
    const T* value = blocks[first / BLOCK] + d;
    for (int64_t t = first; t < least(count, first + BLOCK); ++t, value += width) {
      Vec values[V];
      UNROLL for (int v = 0; v < V; ++v) values[v] = load(value + v * LANES);
      UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < V; ++v) sums[r][v] = fma(splat(weights[r * SPAN + t]), values[v], sums[r][v]);
    }
  }
  UNROLL for (int r = 0; r < R; ++r)
    UNROLL for (int v = 0; v < V; ++v) store(partials + r * Partial::floats(width) + d + v * LANES, sums[r][v]);
}

// As sum_values, for values that lie anywhere.
template <int R, int V, class T>
INLINE void sum_listed_values(const float* weights, const T* const* listed, int64_t count, int64_t d, int64_t width,
                              float* partials) {
  Vec sums[R][V] = {};
  for (int64_t t = 0; t < count; ++t) {
    Vec values[V];
    UNROLL for (int v = 0; v < V; ++v) values[v] = load(listed[t] + d + v * LANES);
    UNROLL for (int r = 0; r < R; ++r)
      UNROLL for (int v = 0; v < V; ++v) sums[r][v] = fma(splat(weights[r * SPAN + t]), values[v], sums[r][v]);
  }
  UNROLL for (int r = 0; r < R; ++r)
    UNROLL for (int v = 0; v < V; ++v) store(partials + r * Partial::floats(width) + d + v * LANES, sums[r][v]);
}

INLINE void merge(Partial into, Partial next) {
  const float highest = into.highest() > next.highest() ? into.highest() : next.highest();
  const Vec keep = exp(splat(into.highest() - highest)), add = exp(splat(next.highest() - highest));
  for (int64_t d = 0; d < into.width; d += LANES)
    store(into.values + d, fma(load(next.values + d), add, load(into.values + d) * keep));
  into.total() = into.total() * keep[0] + next.total() * add[0];
  into.highest() = highest;
}

struct Attending {
  const PagedAttention& c;
  const Batch& b;
  const float* qkv;
  float* y;
  const float* chosen;  // [tokens][top_k] groups, if attention is sparse.
  int64_t top_k;
  const int64_t group = c.heads / c.kv_heads, width = value_width(c), floats = Partial::floats(width);

  int64_t token(const Queries& q, int r) const { return b.query_starts[q.sequence] + (q.first + r) / group; }
  int64_t head(const Queries& q, int r) const { return q.kv_head * group + (q.first + r) % group; }

  int32_t position(const Queries& q, int r) const {
    return b.lengths[q.sequence] - (b.query_starts[q.sequence + 1] - token(q, r));
  }

  // How many keys at the start of a token's list are those of chosen groups.
  int32_t chosen_keys(int32_t position) const { return least((position + 1) / c.group_size, top_k) * c.group_size; }

  // Query r sees the keys in [from, to). In sparse attention these are places in its list.
  int32_t to(const Queries& q, int r) const {
    if (chosen) return chosen_keys(position(q, r)) + (position(q, r) + 1) % c.group_size;
    return c.causal ? position(q, r) + 1 : b.lengths[q.sequence];
  }
  int32_t from(const Queries& q, int r) const {
    if (c.chunked) return position(q, r) / c.window * c.window;
    return c.window ? most(to(q, r) - c.window, 0) : 0;
  }
  bool sees(const Queries& q, int r, int32_t span) const {
    return from(q, r) < (span + 1) * SPAN && to(q, r) > span * SPAN;
  }

  const float* bias(const Queries& q, int r, int32_t key) const {
    if (!c.bias) return nullptr;
    return c.bias + head(q, r) * c.bias_width + key + (c.bias_origin < 0 ? 0 : c.bias_origin - position(q, r));
  }

  float scale(const Queries& q, int r) const {
    if (!c.scaling_beta) return c.scale;
    const int64_t periods = (position(q, r) + c.scaling_offset) / c.scaling_period;
    return c.scale * (1.f + c.scaling_beta * __builtin_log1pf(periods));
  }

  // A thread's room for packed queries and two sets of partials.
  float* room() const {
    return static_cast<float*>(scratch(Scratch::rows, ROWS * (width + 2 * floats) * sizeof(float)));
  }

  // As [head_dim][queries], or for sparse attention as [queries][width].
  void pack(const Queries& q, float* packed) const {
    for (int r = 0; r < q.count; ++r) {
      const float* query = qkv + token(q, r) * qkv_width(c) + head(q, r) * c.head_dim;
      const float factor = scale(q, r);
      if (chosen)
        for (int64_t d = 0; d < width; d += LANES) store(packed + r * width + d, load(query + d, c.head_dim - d) * factor);
      else
        for (int64_t d = 0; d < c.head_dim; ++d) packed[d * q.count + r] = query[d] * factor;
    }
  }

  template <int R, class T>
  NOINLINE void attend_span_as(const Queries& q, const float* packed, int32_t span, float* partials) const {
    // Blocks before a sliding window may be another sequence's by now, and even a weight of 0 would let a NaN through.
    const int32_t start = most(span * SPAN, from(q, 0) / BLOCK * BLOCK);
    const int32_t count = least((span + 1) * SPAN, to(q, R - 1)) - start;
    const int32_t* table = b.block_tables + q.sequence * b.table_width + start / BLOCK;
    alignas(64) float scores[R * SPAN];
    const T *keys[SPAN / BLOCK], *values[SPAN / BLOCK];
    const int blocks = ceil_div(count, BLOCK);
    for (int i = 0; i < blocks; ++i) {
      keys[i] = keys_of<T>(c, table[i], q.kv_head);
      values[i] = values_of<T>(c, table[i], q.kv_head);
    }
    constexpr int N = least(SPAN / BLOCK, ROWS / R);
    for (int i = 0; i < blocks; i += N)
      with_count<N>(blocks - i, [&](auto n) { score_blocks<R, n.value>(packed, keys + i, c.head_dim, scores + i * BLOCK); });
    for (int r = 0; r < R; ++r)
      weigh(scores + r * SPAN, from(q, r) - start, to(q, r) - start, count, c.softcap, bias(q, r, start),
            {partials + r * floats, width});
    constexpr int V = 2 * R <= ROWS ? 4 : 2;
    int64_t d = 0;
    for (; d + V * LANES <= width; d += V * LANES) sum_values<R, V>(scores, values, count, d, width, partials);
    for (; d < width; d += LANES) sum_values<R, 1>(scores, values, count, d, width, partials);
  }

  // Finds `count` of the keys and values in the list of these queries' one token, from place `start` on.
  template <class T>
  NOINLINE void find_listed(const Queries& q, int32_t start, int32_t count, const T** keys, const T** values) const {
    const int32_t size = c.group_size, own = position(q, 0), in_groups = chosen_keys(own);
    const int32_t* table = b.block_tables + q.sequence * b.table_width;
    const float* groups = chosen + token(q, 0) * top_k;
    for (int32_t t = 0; t < count; ++t) {
      const int32_t place = start + t, group = place < in_groups ? int32_t(groups[place / size]) : own / size;
      const int32_t key = group * size + place % size;
      keys[t] = keys_of<T>(c, table[key / BLOCK], q.kv_head) + key % BLOCK * c.head_dim;
      values[t] = values_of<T>(c, table[key / BLOCK], q.kv_head) + key % BLOCK * width;
    }
  }

  template <int R, class T>
  NOINLINE void attend_listed_as(const Queries& q, const float* packed, int32_t span, float* partials) const {
    const int32_t start = span * SPAN, count = least(SPAN, to(q, 0) - start);
    const T *keys[SPAN], *values[SPAN];
    find_listed(q, start, count, keys, values);
    alignas(64) float scores[R * SPAN] = {};
    for (int32_t t = 0; t < count; ++t) {
      prefetch_row(keys[least(t + 4, count - 1)], c.head_dim);
      prefetch_row(values[t], width);
      dot_row<R>(packed, width, keys[t], c.head_dim, scores + t, SPAN);
    }
    for (int r = 0; r < R; ++r) weigh(scores + r * SPAN, 0, count, count, c.softcap, nullptr, {partials + r * floats, width});
    int64_t d = 0;
    for (; d + 2 * LANES <= width; d += 2 * LANES) sum_listed_values<R, 2>(scores, values, count, d, width, partials);
    if (d < width) sum_listed_values<R, 1>(scores, values, count, d, width, partials);
  }

  void attend_span(const Queries& q, const float* packed, int32_t span, float* partials) const {
    with_dtype(c.dtype, [&](auto t) {
      with_count<ROWS>(q.count, [&](auto r) {
        if (chosen) return attend_listed_as<r.value, decltype(t)>(q, packed, span, partials);
        attend_span_as<r.value, decltype(t)>(q, packed, span, partials);
      });
    });
  }

  void merge_span(const Queries& q, int32_t span, float* into, float* next) const {
    for (int r = 0; r < q.count; ++r) {
      if (!sees(q, r, span)) continue;
      if (from(q, r) / SPAN == span)
        std::memmove(into + r * floats, next + r * floats, floats * sizeof(float));
      else
        merge({into + r * floats, width}, {next + r * floats, width});
    }
  }

  void finish(const Queries& q, float* partials) const {
    for (int r = 0; r < q.count; ++r) {
      const Partial partial{partials + r * floats, width};
      if (c.sinks) partial.total() += exp(splat(c.sinks[head(q, r)] - partial.highest()))[0];
      float* out = y + (token(q, r) * c.heads + head(q, r)) * c.value_dim;
      for (int64_t d = 0; d < c.value_dim; d += LANES)
        store(out + d, load(partial.values + d) / partial.total(), c.value_dim - d);
    }
  }

  void walk_spans(const Queries& q) const {
    float *packed = room(), *merged = packed + ROWS * width, *next = merged + ROWS * floats;
    pack(q, packed);
    attend_span(q, packed, q.first_span, merged);
    for (int32_t span = q.first_span + 1; span < q.first_span + q.spans; ++span) {
      attend_span(q, packed, span, next);
      merge_span(q, span, merged, next);
    }
    finish(q, merged);
  }

  // For too few queries to keep every thread busy, as when one client decodes.
  void share_spans(const Queries* all, int64_t count, int64_t partial_floats) const {
    float* partials = static_cast<float*>(scratch(Scratch::partials, partial_floats * sizeof(float)));
    const auto result = [&](const Queries& q, int32_t span) { return partials + q.partials + span * q.count * floats; };
    int64_t spans = 0;
    for (int64_t i = 0; i < count; ++i) spans = most(spans, all[i].spans);
    parallel_for(count * spans, [&](int64_t task) {
      const Queries& q = all[task / spans];
      const int32_t span = task % spans;
      if (span >= q.spans) return;
      float* packed = room();
      pack(q, packed);
      attend_span(q, packed, q.first_span + span, result(q, span));
    });
    parallel_for(count, [&](int64_t i) {
      const Queries& q = all[i];
      for (int32_t span = 1; span < q.spans; ++span) merge_span(q, q.first_span + span, result(q, 0), result(q, span));
      finish(q, result(q, 0));
    });
  }

  void run() const {
    const int64_t tokens = b.query_starts[b.sequences];
    const int64_t bound = c.kv_heads * (tokens * group / ROWS + (chosen ? tokens : b.sequences));
    Queries* all = static_cast<Queries*>(scratch(Scratch::tasks, bound * sizeof(Queries)));
    int64_t count = 0, partial_floats = 0;
    for (int32_t sequence = 0; sequence < b.sequences; ++sequence) {
      const int32_t queries = (b.query_starts[sequence + 1] - b.query_starts[sequence]) * group;
      for (int32_t kv_head = 0; kv_head < c.kv_heads; ++kv_head) {
        for (int32_t first = 0, size; first < queries; first += size) {
          size = least(ROWS, chosen ? group - first % group : queries - first);  // Tokens share no list of keys.
          Queries q{sequence, kv_head, first, size, 0, 0, partial_floats};
          q.first_span = from(q, 0) / SPAN;
          q.spans = ceil_div(to(q, q.count - 1), SPAN) - q.first_span;
          partial_floats += q.spans * q.count * floats;
          all[count++] = q;
        }
      }
    }
    if (threads() > 1 && count < 4 * threads()) return share_spans(all, count, partial_floats);
    parallel_for(count, [&](int64_t i) { walk_spans(all[i]); });
  }
};

void PagedAttention::run(const Call& call) const {
  float* qkv = call.inputs[0];
  if (writes_cache || normed_heads || clip || call.batch->pairs)
    rotate_and_cache(*this, *call.batch, qkv, call.inputs[1]);
  if (heads) Attending{*this, *call.batch, qkv, call.output, call.inputs[2], call.input_widths[2]}.run();
}

}  // namespace
}  // namespace trireme
