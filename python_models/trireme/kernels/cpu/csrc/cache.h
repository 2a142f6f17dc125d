// The norms and rotary embedding of queries and keys, and writing keys and values into the paged cache.
#pragma once
#include "norm.h"

namespace trireme {
namespace {

// One layer's attention and its cache. A block holds, for each KV head, keys as [head_dim][BLOCK]
// and then values as [BLOCK][padded head_dim].
struct PagedAttention {
  void* cache;
  int64_t block_stride;  // In elements.
  Dtype dtype;
  int64_t heads, kv_heads, head_dim;  // With no heads, keys and values are only cached.
  bool writes_cache;                  // If not, the input holds only queries.
  bool causal;
  float scale, softcap;  // 0 is no cap.
  int64_t window;        // 0 is none.
  // [heads][bias_width], or null. A key's column is its position, plus bias_origin less the
  // query's position if bias_origin is not negative.
  const float* bias;
  int64_t bias_width, bias_origin;
  const float *query_norm, *key_norm;  // RMSNorm weights for each head, or null.
  float norm_eps;
  OPERANDS(cache, block_stride, dtype, heads, kv_heads, head_dim, writes_cache, causal, scale, softcap, window, bias,
           bias_width, bias_origin, query_norm, key_norm, norm_eps)

  void run(const Call& call) const;  // Takes Q, K and V side by side, and a batch. See attention.h.
};

INLINE int64_t value_width(const PagedAttention& c) { return round_up(c.head_dim, CHUNK); }
INLINE int64_t qkv_width(const PagedAttention& c) { return (c.heads + 2 * c.kv_heads * c.writes_cache) * c.head_dim; }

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

template <class T>
void cache_token(const PagedAttention& c, const float* qkv, int64_t slot) {
  for (int64_t head = 0; head < c.kv_heads; ++head) {
    const float* key = qkv + (c.heads + head) * c.head_dim;
    const float* value = key + c.kv_heads * c.head_dim;
    T* keys = keys_of<T>(c, slot / BLOCK, head) + slot % BLOCK;
    T* values = values_of<T>(c, slot / BLOCK, head) + slot % BLOCK * value_width(c);
    for (int64_t d = 0; d < value_width(c); d += LANES) {
      const int64_t left = c.head_dim - d;
      T narrowed[LANES];
      store(narrowed, load(key + d, left));
      for (int64_t i = 0; i < least(LANES, left); ++i) keys[(d + i) * BLOCK] = narrowed[i];
      store(values + d, load(value + d, left));
    }
  }
}

void rotate_and_cache(const PagedAttention& c, const Batch& b, float* qkv) {
  parallel_for(b.query_starts[b.sequences], [&](int64_t token) {
    float* row = qkv + token * qkv_width(c);
    for (int64_t head = 0; head < c.heads + c.kv_heads; ++head) {
      float* vector = row + head * c.head_dim;
      if (const float* weight = head < c.heads ? c.query_norm : c.key_norm)
        norm_row({weight, nullptr, c.head_dim, c.norm_eps, false}, vector, nullptr, vector);
      rotate(vector, b.cos + token * b.pairs, b.sin + token * b.pairs, b.pairs);
    }
    with_dtype(c.dtype, [&](auto t) { cache_token<decltype(t)>(c, row, b.slots[token]); });
  });
}

}  // namespace
}  // namespace trireme
