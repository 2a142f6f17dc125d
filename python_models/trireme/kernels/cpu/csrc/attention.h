// Attention straight over the paged cache, with an online softmax.
//
// Keys are cut into spans at fixed absolute positions. A query takes a softmax of each span alone
// and merges these in order. So its bits are the same in a prompt's chunk or in a decode step, and
// whether one thread walks the spans or several share them.
//
// In sparse attention a token has a list of keys: those of its chosen groups, and then those of its
// unfinished group. Spans are then cut from that list, and no other key is read.
#pragma once
#include "attention_tiles.h"
#include "cache.h"
#include "rows.h"

namespace trireme {
namespace {

// Up to ROWS queries of one sequence that read the same KV head. Query i of a sequence is head
// i % group of that KV head's group, for the sequence's new token i / group.
struct Queries {
  int32_t sequence, kv_head, first, count;
  int32_t first_span, spans;  // Those that any of them sees.
  // If threads share its spans: where their results start, and how many are yet to come.
  int64_t partials;
  int32_t spans_left;
};

// What a thread takes at a time: all the spans of some neighbouring tiles of queries, or one span of a shared tile.
struct AttentionTask {
  Queries* tiles;
  int32_t tile_count;
  int32_t span;  // The first.
  bool is_shared;
};

// A span of the keys that some queries read.
struct SpanOf {
  const Queries& q;
  int32_t span;
};

// Calls f with a value of the struct in attention_tiles.h that reads this layer's cache.
template <class F>
INLINE void with_arithmetic(const PagedAttention& c, const F& f) {
#if defined(__AVX512BF16__)
  if (is_paired(c)) return f(Pairing{});
#endif
  with_dtype(c.dtype, [&](auto t) { f(Widening<decltype(t)>{}); });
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
    return c.causal && b.key_ends ? b.key_ends[token(q, r)] : window_end(q, r);
  }
  int32_t window_end(const Queries& q, int r) const { return c.causal ? position(q, r) + 1 : b.lengths[q.sequence]; }
  int32_t from(const Queries& q, int r) const {
    if (c.chunked) return position(q, r) / c.window * c.window;
    return c.window ? most(window_end(q, r) - c.window, 0) : 0;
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

  // As score_blocks reads them, or for sparse attention as [queries][width].
  void pack(const Queries& q, float* packed) const {
    for (int r = 0; r < q.count; ++r) {
      const float* query = qkv + token(q, r) * qkv_width(c) + head(q, r) * c.head_dim;
      const float factor = scale(q, r);
      if (chosen)
        for (int64_t d = 0; d < width; d += LANES) store(packed + r * width + d, load(query + d, c.head_dim - d) * factor);
      else if (is_paired(c))
        scatter_pairs(query, factor, c.head_dim, packed + r, q.count);
      else
        for (int64_t d = 0; d < c.head_dim; ++d) packed[d * q.count + r] = query[d] * factor;
    }
  }

  // Blocks before a sliding window may be another sequence's by now, and even a weight of 0 would let a NaN through.
  int32_t first_key(SpanOf at) const { return most(at.span * SPAN, from(at.q, 0) / BLOCK * BLOCK); }
  int32_t end_key(SpanOf at) const { return least((at.span + 1) * SPAN, to(at.q, at.q.count - 1)); }

  // A short span's last block is repeated.
  template <class T>
  void find_keys(SpanOf at, const T* (&keys)[SPAN / BLOCK]) const {
    const int32_t* table = b.block_tables + at.q.sequence * b.table_width;
    const int32_t first = first_key(at) / BLOCK, last = (end_key(at) - 1) / BLOCK;
    for (int i = 0; i < SPAN / BLOCK; ++i) keys[i] = keys_of<T>(c, table[least(first + i, last)], at.q.kv_head);
  }

  template <class A>
  NOINLINE void attend_span_as(SpanOf at, SpanOf next, const float* packed, float* partials) const {
    using Operand = typename A::Operand;
    const Queries& q = at.q;
    const int32_t start = first_key(at), count = end_key(at) - start, padded = round_up(count, LANES * A::STEP);
    SpanBlocks<typename A::Cached> span{{}, {}, c.head_dim, width};
    find_keys(at, span.keys);
    find_keys(next, span.next_keys);
    alignas(64) float scores[ROWS * SPAN];
    alignas(64) Operand weights[ROWS * SPAN];
    with_count<ROWS>(q.count, [&](auto r) {
      score_span<A, r.value>(reinterpret_cast<const Operand*>(packed), span, ceil_div(count, BLOCK), scores);
    });
    const bool all_see_all = count == SPAN && from(q, q.count - 1) <= start && to(q, 0) >= start + SPAN;
    Vec by_query[LANES];
    for (int r = 0; r < q.count; ++r) {
      float* own = scores + r * SPAN;
      if (c.softcap || c.bias) cap_and_bias(own, count, c.softcap, bias(q, r, start));
      if (all_see_all)
        by_query[r] = mask_scores(own, 0, SPAN, SPAN);
      else
        by_query[r] = mask_scores(own, from(q, r) - start, least(to(q, r) - start, count), padded);
    }
    for (int r = q.count; r < LANES; ++r) by_query[r] = Vec{};
    const Vec highest = max_each(by_query);
    for (int r = 0; r < q.count; ++r) by_query[r] = weigh(scores + r * SPAN, highest[r], padded, weights + r * SPAN);
    const Vec totals = sum_each(by_query);
    for (int r = 0; r < q.count; ++r) {
      const Partial partial{partials + r * floats, width};
      partial.highest() = highest[r];
      partial.total() = totals[r];
    }
    with_count<ROWS>(q.count, [&](auto r) { sum_span<A, r.value>(weights, span, count, partials); });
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
    for (int r = 0; r < R; ++r) {
      const Partial partial{partials + r * floats, width};
      float* own = scores + r * SPAN;
      if (c.softcap) cap_and_bias(own, count, c.softcap, nullptr);
      partial.highest() = max_lanes(mask_scores(own, 0, count, count));
      partial.total() = sum_lanes(weigh(own, partial.highest(), count, own));
    }
    int64_t d = 0;
    for (; d + 2 * LANES <= width; d += 2 * LANES) sum_listed_values<R, 2>(scores, values, count, d, width, partials);
    if (d < width) sum_listed_values<R, 1>(scores, values, count, d, width, partials);
  }

  // `next` is the span that this thread will probably read afterwards.
  void attend_span(SpanOf at, SpanOf next, const float* packed, float* partials) const {
    if (!chosen) return with_arithmetic(c, [&](auto a) { attend_span_as<decltype(a)>(at, next, packed, partials); });
    with_dtype(c.dtype, [&](auto t) {
      with_count<ROWS>(at.q.count, [&](auto r) { attend_listed_as<r.value, decltype(t)>(at.q, packed, at.span, partials); });
    });
  }

  void merge_span(const Queries& q, int32_t span, float* into, float* next) const {
    const Merger merger(into, next, q.count, width);
    const bool all_go_on = from(q, q.count - 1) < span * SPAN && to(q, 0) > span * SPAN;
    for (int r = 0; r < q.count; ++r) {
      if (all_go_on)
        merger.merge(r);
      else if (sees(q, r, span))
        from(q, r) / SPAN == span ? merger.replace(r) : merger.merge(r);
    }
  }

  void finish(const Queries& q, float* partials) const {
    for (int r = 0; r < q.count; ++r) {
      const Partial partial{partials + r * floats, width};
      if (c.sinks) partial.total() += exp(splat(c.sinks[head(q, r)] - partial.highest()))[0];
      float* out = y + (token(q, r) * c.heads + head(q, r)) * c.value_dim;
      const float factor = 1.f / partial.total();
      for (int64_t d = 0; d < c.value_dim; d += LANES) store(out + d, load(partial.values + d) * factor, c.value_dim - d);
    }
  }

  // All the tiles read a span before any reads the next, so that it comes from memory once.
  void walk_spans(const AttentionTask& task, SpanOf afterwards) const {
    const int64_t tile_floats = ROWS * (width + floats);
    float* const room = static_cast<float*>(scratch(Scratch::rows, (task.tile_count + 1) * tile_floats * sizeof(float)));
    const auto packed = [&](int i) { return room + (i + 1) * tile_floats; };
    const auto merged = [&](int i) { return packed(i) + ROWS * width; };
    const Queries& last = task.tiles[task.tile_count - 1];
    const int32_t end = last.first_span + last.spans;
    for (int32_t span = task.span; span < end; ++span) {
      for (int i = 0; i < task.tile_count; ++i) {
        const Queries& q = task.tiles[i];
        if (span < q.first_span || span >= q.first_span + q.spans) continue;
        const SpanOf at{q, span};
        const SpanOf next = &q != &last ? at : span + 1 < end ? SpanOf{q, span + 1} : afterwards;
        if (span == q.first_span) {
          pack(q, packed(i));
          attend_span(at, next, packed(i), merged(i));
        } else {
          attend_span(at, next, packed(i), room);
          merge_span(q, span, merged(i), room);
        }
      }
    }
    for (int i = 0; i < task.tile_count; ++i) finish(task.tiles[i], merged(i));
  }

  // The thread that ends a tile's last span merges them all.
  void share_span(Queries& q, int32_t span, SpanOf afterwards, float* partials) const {
    const auto result = [&](int32_t span) { return partials + q.partials + (span - q.first_span) * q.count * floats; };
    float* packed = static_cast<float*>(scratch(Scratch::rows, ROWS * width * sizeof(float)));
    pack(q, packed);
    attend_span({q, span}, afterwards, packed, result(span));
    if (__atomic_sub_fetch(&q.spans_left, 1, __ATOMIC_ACQ_REL)) return;
    for (span = q.first_span + 1; span < q.first_span + q.spans; ++span)
      merge_span(q, span, result(q.first_span), result(span));
    finish(q, result(q.first_span));
  }

  // Cuts the batch's queries into tiles, and returns their number.
  int64_t list_tiles(Queries* tiles) const {
    int64_t count = 0;
    for (int32_t sequence = 0; sequence < b.sequences; ++sequence) {
      const int32_t queries = (b.query_starts[sequence + 1] - b.query_starts[sequence]) * group;
      for (int32_t kv_head = 0; kv_head < c.kv_heads; ++kv_head) {
        for (int32_t first = 0, size; first < queries; first += size) {
          size = least(ROWS, chosen ? group - first % group : queries - first);  // Tokens share no list of keys.
          Queries& q = tiles[count++] = {sequence, kv_head, first, size, 0, 0, 0, 0};
          q.first_span = from(q, 0) / SPAN;
          q.spans = ceil_div(to(q, q.count - 1), SPAN) - q.first_span;
        }
      }
    }
    return count;
  }

  void run() const {
    constexpr int64_t TASKS_PER_THREAD = 8, MOST_TILES = 8;
    const int64_t tokens = b.query_starts[b.sequences];
    const int64_t bound = c.kv_heads * (tokens * group / ROWS + (chosen ? tokens : b.sequences));
    Queries* tiles = static_cast<Queries*>(scratch(Scratch::tiles, bound * sizeof(Queries)));
    const int64_t tile_count = list_tiles(tiles);

    // A tile with more spans than a task should have is shared, as when a long sequence decodes.
    int64_t all_spans = 0, most_tasks = 0;
    for (int64_t i = 0; i < tile_count; ++i) all_spans += tiles[i].spans;
    const int64_t most_spans = threads() > 1 ? ceil_div(all_spans, TASKS_PER_THREAD * threads()) : all_spans;
    for (int64_t i = 0; i < tile_count; ++i) most_tasks += tiles[i].spans > most_spans ? tiles[i].spans : 1;

    AttentionTask* tasks = static_cast<AttentionTask*>(scratch(Scratch::tasks, most_tasks * sizeof(AttentionTask)));
    int64_t count = 0, partial_floats = 0;
    for (Queries* q = tiles; q < tiles + tile_count; ++q) {
      AttentionTask* open = count && q->first && !chosen && !tasks[count - 1].is_shared ? tasks + count - 1 : nullptr;
      if (q->spans > most_spans) {
        q->partials = partial_floats;
        q->spans_left = q->spans;
        partial_floats += q->spans * q->count * floats;
        for (int32_t span = 0; span < q->spans; ++span) tasks[count++] = {q, 1, q->first_span + span, true};
      } else if (open && open->tile_count < least(MOST_TILES, most_spans / q->spans)) {
        ++open->tile_count;
      } else {
        tasks[count++] = {q, 1, q->first_span, false};
      }
    }

    float* partials = static_cast<float*>(scratch(Scratch::partials, partial_floats * sizeof(float)));
    parallel_for(count, [&](int64_t i) {
      const AttentionTask &task = tasks[i], &next = tasks[least(i + 1, count - 1)];
      const SpanOf afterwards{*next.tiles, next.span};
      task.is_shared ? share_span(*task.tiles, task.span, afterwards, partials) : walk_spans(task, afterwards);
    });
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
