// Multi-head latent attention straight over the paged cache, with an online softmax.
//
// A query's keys are cut into spans at fixed places. It takes a softmax of each span alone and merges these in
// order. So its bits are the same in a prompt's chunk or in a decode step, and whether one thread walks the spans
// or several share them.
#pragma once
#include "latent_cache.h"
#include "norm.h"

namespace trireme {
namespace {

// Takes the absorbed queries, the queries, the latents with their rope keys, the chosen keys or null, and a batch.
struct LatentAttention {
  RowCache cache;
  const float* norm;
  int64_t heads, latent_size, rope_size;
  float scale, norm_eps;
  bool interleaved;
  float scaling_beta;  // As in QueryScaling.
  int64_t scaling_period, scaling_offset;
  OPERANDS(cache, norm, heads, latent_size, rope_size, scale, norm_eps, interleaved, scaling_beta, scaling_period,
           scaling_offset)

  void run(const Call& call) const;
};

// Up to QUERY_LANES queries of one sequence. The step's query i is head i % heads of its token i / heads.
struct LatentQueries {
  int64_t first, count;
  int64_t first_position;  // That of the first one's token.
  const int32_t* table;
  const float* chosen;  // If not null, all are of one token, and these are the positions of its keys.
  int64_t keys;         // How many the last one sees.

  int64_t spans() const { return ceil_div(keys, LATENT_SPAN); }
};

// A softmax over some keys, for V vectors of queries.
template <int V>
struct LatentSoftmax {
  Vec* vectors;

  static int64_t size(int64_t latent_size) { return (2 + latent_size) * V; }
  Vec& highest(int v) const { return vectors[v]; }    // Of the scores.
  Vec& total(int v) const { return vectors[V + v]; }  // Of the weights.
  Vec* sums() const { return vectors + 2 * V; }       // [latent_size][V]: the latents, weighted.

  void merge(LatentSoftmax next, int64_t latent_size) const {
    Vec keep[V], add[V];
    for (int v = 0; v < V; ++v) {
      const Vec higher = maximum(highest(v), next.highest(v));
      keep[v] = exp(highest(v) - higher);
      add[v] = exp(next.highest(v) - higher);
      total(v) = fma(next.total(v), add[v], total(v) * keep[v]);
      highest(v) = higher;
    }
    for (int64_t i = 0; i < latent_size * V; i += V)
      UNROLL for (int v = 0; v < V; ++v) sums()[i + v] = fma(next.sums()[i + v], add[v], sums()[i + v] * keep[v]);
  }
};

struct LatentAttending {
  const LatentAttention& c;
  const Call& call;
  const Batch& b = *call.batch;
  // In vectors, for the most queries.
  const int64_t packed_size = c.cache.width * 2, softmax_size = LatentSoftmax<2>::size(c.latent_size);

  template <class F>
  static void with_vectors(const LatentQueries& q, const F& f) {
    with_count<2>(ceil_div(q.count, LANES), f);
  }

  int64_t position(const LatentQueries& q, int64_t i) const {
    return q.first_position + (q.first + i) / c.heads - q.first / c.heads;
  }

  void cache_token(int64_t row) const {
    const float* kv = call.inputs[2] + row * c.cache.width;
    float* key = scratch_of<float>(Scratch::rows, c.cache.width);
    norm_row({c.norm, nullptr, c.latent_size, c.norm_eps, false}, kv, nullptr, key);
    copy_rotated(b, row, c.interleaved, kv + c.latent_size, c.rope_size, key + c.latent_size, 1);
    c.cache.write(b.slots[row], key);
  }

  // Lays the queries out as [latent_size + rope_size][V], rotated and scaled.
  template <int V>
  void pack(const LatentQueries& q, Vec* packed) const {
    constexpr int STRIDE = V * LANES;
    const int64_t head_size = call.input_widths[1] / c.heads;
    if (q.count < STRIDE) std::memset(packed, 0, c.cache.width * V * sizeof(Vec));
    float* lanes = reinterpret_cast<float*>(packed);
    for (int64_t first = 0; first < c.latent_size; first += CHUNK)  // A few rows at a time, which stay in L1.
      for (int64_t i = 0; i < q.count; ++i)
        for (int64_t d = first; d < least(first + CHUNK, c.latent_size); ++d)
          lanes[d * STRIDE + i] = call.inputs[0][(q.first + i) * c.latent_size + d];
    Vec scales[V] = {};
    for (int64_t i = 0; i < q.count; ++i) {
      const float* rope = call.inputs[1] + (q.first + i + 1) * head_size - c.rope_size;
      copy_rotated(b, (q.first + i) / c.heads, c.interleaved, rope, c.rope_size, lanes + c.latent_size * STRIDE + i, STRIDE);
      const int64_t periods = (position(q, i) + c.scaling_offset) / c.scaling_period;
      scales[i / LANES][i % LANES] = c.scale * (1 + c.scaling_beta * __builtin_log1pf(periods));
    }
    for (int64_t i = 0; i < c.cache.width * V; ++i) packed[i] *= scales[i % V];
    if (c.cache.paired()) pair_up<V>(packed, c.cache.width);
  }

  template <int V>
  void attend_span(const LatentQueries& q, const Vec* packed, int64_t span, LatentSoftmax<V> result) const {
    const int64_t start = span * LATENT_SPAN, count = least(LATENT_SPAN, q.keys - start);
    const RowSpan keys(c.cache, q.table, q.chosen, start, count);
    Vec weights[LATENT_SPAN * V];
    keys.score<V>(packed, weights);
    for (int v = 0; v < V; ++v) {
      Ints seen = Ints{} + LATENT_SPAN;  // Of the span's keys.
      for (int i = 0; i < LANES && start + count > q.first_position + 1; ++i) seen[i] = position(q, v * LANES + i) + 1 - start;
      // Finite, so that merging a span of which a query sees nothing changes nothing.
      Vec highest = splat(-__FLT_MAX__), total{};
      for (int32_t t = 0; t < count; ++t) {
        Vec& score = weights[t * V + v];
        score = t < seen ? score : splat(-INF);
        highest = maximum(highest, score);
      }
      for (int64_t t = 0; t < count; ++t) total += weights[t * V + v] = exp(weights[t * V + v] - highest);
      result.highest(v) = highest;
      result.total(v) = total;
    }
    keys.sum<V>(c.latent_size, weights, result.sums());
  }

  template <int V>
  void finish(const LatentQueries& q, LatentSoftmax<V> softmax) const {
    for (int64_t i = 0; i < c.latent_size * V; ++i) softmax.sums()[i] /= softmax.total(i % V);
    const float* lanes = reinterpret_cast<const float*>(softmax.sums());
    for (int64_t first = 0; first < c.latent_size; first += CHUNK)
      for (int64_t i = 0; i < q.count; ++i)
        for (int64_t d = first; d < least(first + CHUNK, c.latent_size); ++d)
          call.output[(q.first + i) * c.latent_size + d] = lanes[d * V * LANES + i];
  }

  template <int V>
  void walk_spans(const LatentQueries& q) const {
    Vec* packed = scratch_of<Vec>(Scratch::rows, packed_size + 2 * softmax_size);
    const LatentSoftmax<V> merged{packed + packed_size}, next{packed + packed_size + softmax_size};
    pack<V>(q, packed);
    attend_span(q, packed, 0, merged);
    for (int64_t span = 1; span < q.spans(); ++span) {
      attend_span(q, packed, span, next);
      merged.merge(next, c.latent_size);
    }
    finish(q, merged);
  }

  // For too few queries to keep every thread busy, as when one client decodes. Spans are taken in rounds, which
  // bounds the memory of their results.
  void share_spans(const LatentQueries* all, int64_t count) const {
    int64_t spans = 0;
    for (int64_t i = 0; i < count; ++i) spans = most(spans, all[i].spans());
    const int64_t round = least(spans, ceil_div(8 * threads(), count)), room = packed_size + (1 + round) * softmax_size;
    Vec* memory = scratch_of<Vec>(Scratch::partials, count * room);
    const auto packed = [&](int64_t i) { return memory + i * room; };
    // The first span's result has a place of its own, and the others are merged into it.
    const auto result = [&](int64_t i, int64_t span) {
      return packed(i) + packed_size + (span ? 1 + span % round : 0) * softmax_size;
    };
    parallel_for(count, [&](int64_t i) { with_vectors(all[i], [&](auto v) { pack<v.value>(all[i], packed(i)); }); });
    for (int64_t first = 0; first < spans; first += round) {
      parallel_for(count * round, [&](int64_t task) {
        const int64_t i = task / round, span = first + task % round;
        if (span >= all[i].spans()) return;
        with_vectors(all[i], [&](auto v) { attend_span<v.value>(all[i], packed(i), span, {result(i, span)}); });
      });
      parallel_for(count, [&](int64_t i) {
        with_vectors(all[i], [&](auto v) {
          const LatentSoftmax<v.value> merged{result(i, 0)};
          for (int64_t span = most(first, 1); span < least(first + round, all[i].spans()); ++span)
            merged.merge({result(i, span)}, c.latent_size);
          if (first + round >= spans) finish(all[i], merged);
        });
      });
    }
  }

  // Cuts the queries of some of one sequence's tokens into tiles, and returns the end of those.
  LatentQueries* add_tiles(int64_t first_row, int64_t end_row, LatentQueries* tiles) const {
    const Token token(b, first_row);
    const int64_t top_k = call.input_widths[3];
    const float* chosen = call.inputs[3] ? call.inputs[3] + first_row * top_k : nullptr;
    for (int64_t first = first_row * c.heads; first < end_row * c.heads; first += QUERY_LANES) {
      const int64_t count = least(QUERY_LANES, end_row * c.heads - first);
      LatentQueries q{first, count, token.position + first / c.heads - first_row, token.table, chosen, 0};
      q.keys = chosen ? least(token.position + 1, top_k) : position(q, count - 1) + 1;
      *tiles++ = q;
    }
    return tiles;
  }

  void run() const {
    parallel_for(call.rows, [&](int64_t row) { cache_token(row); });
    LatentQueries* all = scratch_of<LatentQueries>(Scratch::tasks, call.rows * ceil_div(c.heads, QUERY_LANES));
    LatentQueries* end = all;
    if (call.inputs[3])  // Each token has keys of its own.
      for (int64_t row = 0; row < call.rows; ++row) end = add_tiles(row, row + 1, end);
    else
      for (int64_t i = 0; i < b.sequences; ++i) end = add_tiles(b.query_starts[i], b.query_starts[i + 1], end);
    if (threads() > 1 && end - all < 4 * threads()) return share_spans(all, end - all);
    parallel_for(end - all, [&](int64_t i) { with_vectors(all[i], [&](auto v) { walk_spans<v.value>(all[i]); }); });
  }
};

void LatentAttention::run(const Call& call) const {
  if (call.rows) LatentAttending{*this, call}.run();
}

}  // namespace
}  // namespace trireme
