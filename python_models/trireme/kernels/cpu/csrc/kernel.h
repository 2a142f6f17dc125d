// What the Python module and the instruction-set variants agree on.
// Activations are float32 and row-major; weights and the cache have the model's dtype.
#pragma once
#include <cstdint>

namespace trireme {

enum class Dtype { float32, bfloat16, float16 };
enum class Activation { none, silu, gelu, gelu_tanh, relu };

constexpr int CHUNK = 16;  // A packed matrix's inputs and a cached value are padded to a multiple of this.
constexpr int BLOCK = 32;  // Tokens in a cache block.
constexpr int RUN = 32;    // Inputs of a quantized matrix that are sure to share a scale.

// The layout of packed.py, in panels. Four neighbouring bytes of an output's codes share 32 bits.
struct Quantization {
  int64_t bits;  // 0 if the matrix is not quantized.
  int64_t runs, groups;
  const void *scales, *zeros;  // [panels][groups][panel width], in the matrix's dtype. Null zeros are mid-range.
  const int32_t* run_groups;   // [runs]
  const int32_t* columns;      // [runs * RUN], or null if the inputs are in order.
  const float* book;           // 16 values, or null.
  const float* factors;        // For each input, or null.
  bool integer;                // Whether to round the inputs to 8 bits, for the integer dot products.
};

// A matrix packed in panels, each two vectors of outputs wide and `inputs` deep. In bfloat16 the
// weights of two neighbouring inputs share 32 bits. If gated, a panel's first vector is the gate.
struct Linear {
  const void* weight;
  const float* bias;  // In panel order, or null.
  Dtype dtype;
  int64_t inputs, outputs;
  Activation activation;
  bool gated;
  Quantization quantization;
  int64_t stride = outputs;  // Between rows of the result.
};

// y = activation(gain * sums + extra + bias) + residual, for sums that were not finished in their product.
struct Finish {
  const float *gain, *bias;  // Either may be null.
  int64_t outputs;           // If gated, there are twice as many sums, and the first half is the gate.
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

// One layer's attention and its cache. A block holds, for each KV head, keys as [head_dim][BLOCK]
// and then values as [BLOCK][padded head_dim].
struct Attention {
  void* data;
  int64_t block_stride;  // In elements.
  Dtype dtype;
  int64_t heads, kv_heads, head_dim;  // With no heads, keys and values are only cached.
  bool caches;                        // If not, the input holds only queries.
  bool causal;
  float scale, softcap;  // 0 is no cap.
  int64_t window;        // 0 is none.
  // [heads][bias_width], or null. A key's column is its position, plus bias_origin less the
  // query's position if bias_origin is not negative.
  const float* bias;
  int64_t bias_width, bias_origin;
  const float *query_norm, *key_norm;  // RMSNorm weights for each head, or null.
  float norm_eps;
};

// One Mamba layer. A sequence's first block holds [taps - 1 + states][channels] floats: the
// convolution's last inputs, then the recurrent state.
struct Mixer {
  float* data;
  int64_t block_stride;
  int64_t channels, taps, states;  // Rows are padded from `channels` to a multiple of CHUNK.
  const float* weights;            // [taps + 2 + states] rows: the filter, its bias, D and A.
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
  void (*finish)(const Finish&, const float* sums, const float* extra, const float* residual, float* y, int64_t rows);
  void (*embed)(const Linear&, const int64_t* ids, float* y, int64_t rows);
  void (*norm)(const Norm&, const float* x, const float* residual, float* y, int64_t rows);
  void (*attention)(const Attention&, const Batch&, float* qkv, float* y);
  void (*convolve)(const Mixer&, const Batch&, const float* x, float* y);
  // Each row of `selection` is `width` floats and ends with B and C.
  void (*scan)(const Mixer&, const Batch&, const float* x, const float* step, const float* selection, int64_t width,
               const float* gate, float* y);
};

extern const Variant portable, avx2, avx512, avx512_bf16;

}  // namespace trireme
