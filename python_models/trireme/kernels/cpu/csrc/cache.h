// The norms and rotary embedding of queries and keys, and writing keys and values into the paged cache.
#pragma once
#include "norm.h"

namespace trireme {
namespace {

// One layer's attention and its cache. A block holds, for each KV head, keys as [head_dim][BLOCK]
// and then values as [BLOCK][padded head_dim]. Sparse attention reads keys one by one, so its
// keys are [BLOCK][head_dim]. See also is_paired.
struct PagedAttention {
  void* cache;
  int64_t block_stride;  // In elements.
  Dtype dtype;
  int64_t heads, kv_heads, head_dim;  // With no heads, keys and values are only cached.
  int64_t value_dim;                  // At most head_dim, to which the cache pads it.
  bool writes_cache;                  // If not, the input holds only queries.
  bool causal;
  float scale, softcap;  // 0 is no cap.
  int64_t window;        // 0 is none.
  bool chunked;          // The window begins at the last multiple of its size.
  // [heads][bias_width], or null. A key's column is its position, plus bias_origin less the
  // query's position if bias_origin is not negative.
  const float* bias;
  int64_t bias_width, bias_origin;
  const float* sinks;  // [heads], or null.
  float scaling_beta;  // These three are QueryScaling in operations.py. A beta of 0 is none.
  int64_t scaling_period, scaling_offset;
  int64_t normed_heads;                  // So many, counted through the queries, the keys and the values.
  const float *norm_weight, *norm_bias;  // [normed_heads][head_dim]. The bias may be null.
  float norm_eps;
  bool norm_centered, norm_after_rope;
  float clip;  // 0 is no limit.
  bool interleaved_rope;
  int64_t group_size;  // Of the groups of keys that an indexer chooses. 0 if attention is not sparse.
  OPERANDS(cache, block_stride, dtype, heads, kv_heads, head_dim, value_dim, writes_cache, causal, scale, softcap,
           window, chunked, bias, bias_width, bias_origin, sinks, scaling_beta, scaling_period, scaling_offset,
           normed_heads, norm_weight, norm_bias, norm_eps, norm_centered, norm_after_rope, clip, interleaved_rope,
           group_size)

  // Takes Q, K and V side by side, a batch, and perhaps the mean squares of Q and K and the chosen groups.
  // See attention.h.
  void run(const Call& call) const;
};

// Takes Q, K and V side by side.
struct QKMeanSquares {
  int64_t query_width, key_width, all_queries_width, all_keys_width;
  OPERANDS(query_width, key_width, all_queries_width, all_keys_width)

  void run(const Call& call) const {
    parallel_for(call.rows, [&](int64_t token) {
      const float* row = call.inputs[0] + token * call.input_widths[0];
      call.output[2 * token] = sum_of_squares(row, query_width, 0) / all_queries_width;
      call.output[2 * token + 1] = sum_of_squares(row + query_width, key_width, 0) / all_keys_width;
    });
  }
};

INLINE int64_t value_width(const PagedAttention& c) { return round_up(c.head_dim, CHUNK); }
INLINE int64_t qkv_width(const PagedAttention& c) {
  return c.heads * c.head_dim + c.writes_cache * c.kv_heads * (c.head_dim + c.value_dim);
}

// Whether the cache is laid out for products of pairs of bfloat16. Keys are then [head_dim / 2][BLOCK][2], and
// values [BLOCK / 2][padded head_dim][2].
INLINE bool is_paired(const PagedAttention& c) {
  return HAS_BFLOAT16_DOTS && c.dtype == Dtype::bfloat16 && !c.group_size && c.head_dim % 2 == 0;
}

template <class T>
INLINE T* keys_of(const PagedAttention& c, int64_t block, int64_t kv_head) {
  return static_cast<T*>(c.cache) + block * c.block_stride + kv_head * BLOCK * (c.head_dim + value_width(c));
}

template <class T>
INLINE T* values_of(const PagedAttention& c, int64_t block, int64_t kv_head) {
  return keys_of<T>(c, block, kv_head) + BLOCK * c.head_dim;
}

INLINE void rotate(float* head, const float* cos, const float* sin, int64_t pairs) {
  for (int64_t i = 0; i < pairs; i += LANES) {
    const int64_t left = pairs - i;
    const Vec a = load(head + i, left), b = load(head + pairs + i, left);
    const Vec c = load(cos + i, left), s = load(sin + i, left);
    store(head + i, a * c - b * s, left);
    store(head + pairs + i, b * c + a * s, left);
  }
}

INLINE void rotate_side_by_side(float* head, const float* cos, const float* sin, int64_t pairs) {
  for (int64_t i = 0; i < pairs; ++i) {
    const float a = head[2 * i], b = head[2 * i + 1];
    head[2 * i] = a * cos[i] - b * sin[i];
    head[2 * i + 1] = b * cos[i] + a * sin[i];
  }
}

INLINE void clip_head(float* head, int64_t size, float limit) {
  for (int64_t d = 0; d < size; ++d) head[d] = head[d] > limit ? limit : head[d] < -limit ? -limit : head[d];
}

// `mean_squares` are the token's, of all its queries and of all its keys. If null, the head's own is used.
INLINE void norm_head(const PagedAttention& c, int64_t head, const float* mean_squares, float* vector) {
  const int64_t at = head * c.head_dim;
  const Norm norm{c.norm_weight + at, c.norm_bias ? c.norm_bias + at : nullptr, c.head_dim, c.norm_eps, c.norm_centered};
  if (mean_squares)
    normalize_row(norm, vector, 0, mean_squares[head >= c.heads], nullptr, vector);
  else
    norm_row(norm, vector, nullptr, vector);
}

template <class T>
void cache_token(const PagedAttention& c, const float* qkv, int64_t slot) {
  const int64_t token_stride = c.group_size ? c.head_dim : 1, dimension_stride = c.group_size ? 1 : BLOCK;  // Of keys.
  for (int64_t head = 0; head < c.kv_heads; ++head) {
    const float* key = qkv + (c.heads + head) * c.head_dim;
    const float* value = qkv + (c.heads + c.kv_heads) * c.head_dim + head * c.value_dim;
    T* keys = keys_of<T>(c, slot / BLOCK, head) + slot % BLOCK * token_stride;
    T* values = values_of<T>(c, slot / BLOCK, head) + slot % BLOCK * value_width(c);
    for (int64_t d = 0; d < value_width(c); d += LANES) {
      const int64_t left = c.head_dim - d;
      T narrowed[LANES];
      store(narrowed, load(key + d, left));
      for (int64_t i = 0; i < least(LANES, left); ++i) keys[(d + i) * dimension_stride] = narrowed[i];
      store(values + d, load(value + d, c.value_dim - d));
    }
  }
}

// Rounds `factor` times each number to bfloat16, and stores each two neighbours as one 32-bit word.
INLINE void scatter_pairs(const float* numbers, float factor, int64_t count, void* words, int64_t stride) {
  uint32_t* to = static_cast<uint32_t*>(words);
  for (int64_t d = 0; d < count; d += LANES) {
    BFloat16 narrowed[LANES];
    store(narrowed, load(numbers + d, count - d) * factor);
    for (int64_t i = 0; i < least(LANES, count - d); i += 2, to += stride) {
      std::memcpy(to, narrowed + i, sizeof *to);
      asm("" : "+r"(to));  // Or this becomes a slow scatter instruction.
    }
  }
}

#if defined(__AVX512BF16__)
// It must leave the other half of each pair of values alone. In a shared block, another sequence may be reading that.
void cache_paired_token(const PagedAttention& c, const float* qkv, int64_t slot) {
  const int64_t block = slot / BLOCK, place = slot % BLOCK, is_odd = place % 2;
  const __mmask32 halves = is_odd ? 0xaaaaaaaa : 0x55555555;
  for (int64_t head = 0; head < c.kv_heads; ++head) {
    const float* key = qkv + (c.heads + head) * c.head_dim;
    const float* value = qkv + (c.heads + c.kv_heads) * c.head_dim + head * c.value_dim;
    scatter_pairs(key, 1, c.head_dim, keys_of<BFloat16>(c, block, head) + 2 * place, BLOCK);
    BFloat16* pairs = values_of<BFloat16>(c, block, head) + (place - is_odd) * value_width(c);
    for (int64_t d = 0; d < value_width(c); d += LANES) {
      BFloat16 narrowed[LANES];
      store(narrowed, load(value + d, c.value_dim - d));
      _mm512_mask_storeu_epi16(pairs + 2 * d, halves, (__m512i)(widen(narrowed) << int(16 * is_odd)));
    }
  }
}
#endif

void rotate_and_cache(const PagedAttention& c, const Batch& b, float* qkv, const float* mean_squares) {
  const int64_t rotated_heads = c.heads + c.kv_heads * c.writes_cache;
  const int64_t changed_heads = c.clip ? qkv_width(c) / c.head_dim : most(rotated_heads, c.normed_heads);
  parallel_for(b.query_starts[b.sequences], [&](int64_t token) {
    float* row = qkv + token * qkv_width(c);
    const float *cos = b.cos + token * b.pairs, *sin = b.sin + token * b.pairs;
    const float* squares = mean_squares ? mean_squares + 2 * token : nullptr;
    for (int64_t head = 0; head < changed_heads; ++head) {
      float* vector = row + head * c.head_dim;
      const bool is_normed = head < c.normed_heads;
      const int64_t pairs = head < rotated_heads ? b.pairs : 0;
      if (is_normed && !c.norm_after_rope) norm_head(c, head, squares, vector);
      if (c.clip) clip_head(vector, c.head_dim, c.clip);
      if (c.interleaved_rope)
        rotate_side_by_side(vector, cos, sin, pairs);
      else
        rotate(vector, cos, sin, pairs);
      if (is_normed && c.norm_after_rope) norm_head(c, head, squares, vector);
    }
    if (!c.writes_cache) return;
    const int64_t slot = b.slots[token];
#if defined(__AVX512BF16__)
    if (is_paired(c)) return cache_paired_token(c, row, slot);
#endif
    with_dtype(c.dtype, [&](auto t) { cache_token<decltype(t)>(c, row, slot); });
  });
}

}  // namespace
}  // namespace trireme
