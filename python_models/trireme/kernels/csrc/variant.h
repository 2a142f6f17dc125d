// What the Python module and the instruction-set variants agree on.
// Activations are float32 and row-major; weights and the cache have the model's dtype.
#pragma once
#include <cstdint>

namespace trireme {

enum class Dtype { float32, bfloat16, float16 };
enum class Activation { none, silu, gelu, gelu_tanh, relu };

constexpr int CHUNK = 16;  // A packed matrix's inputs and a cached value are padded to a multiple of this.
constexpr int BLOCK = 32;  // Tokens in a cache block.

// A matrix packed in panels, each two vectors of outputs wide and `inputs` deep. In bfloat16 the
// weights of two neighbouring inputs share 32 bits. If gated, a panel's first vector is the gate.
struct Linear {
  const void* weight;
  const float* bias;  // In panel order, or null.
  Dtype dtype;
  int64_t inputs, outputs;
  Activation activation;
  bool gated;
};

struct Norm {
  const float* weight;
  const float* bias;  // Or null.
  int64_t size;
  float eps;
  bool centered;  // LayerNorm if so, else RMSNorm.
};

// One layer's cache. A block holds, for each KV head, keys as [head_dim][BLOCK] and then values
// as [BLOCK][padded head_dim].
struct Cache {
  void* data;
  int64_t block_stride;  // In elements.
  Dtype dtype;
  int64_t heads, kv_heads, head_dim;
};

struct Batch {
  const int64_t* slots;         // [tokens]
  const int32_t* query_starts;  // [sequences + 1]
  const int32_t* lengths;       // [sequences]
  const int32_t* block_tables;  // [sequences][table_width]
  int64_t sequences, table_width;
  const float *cos, *sin;  // [tokens][pairs]
  int64_t pairs;           // Of each head's dimensions that are rotated; may be 0.
};

struct Variant {
  const char* name;
  int lanes;
  void (*linear)(const Linear&, const float* x, const float* residual, float* y, int64_t rows);
  void (*norm)(const Norm&, const float* x, float* y, int64_t rows);
  void (*attention)(const Cache&, const Batch&, float* qkv, float scale, float* y);
};

extern const Variant portable, avx2, avx512, avx512_bf16;

}  // namespace trireme
