// What every C++ kernel has in common, and all that the Python module knows of them.
//
// A kernel is a struct in a header of its own. Its fields are the operands that stay the same from step
// to step, such as weights. Its `run` method takes the rest in a Call. The Python side fills the fields
// by name, from the list in the struct's OPERANDS line. variant.cpp lists the structs.
//
// Activations are float32 and row-major. Weights and the KV cache have the model's dtype.
#pragma once
#include <cstddef>
#include <cstdint>

namespace trireme {

enum class Dtype { float32, bfloat16, float16 };
enum class Activation { none, silu, gelu, gelu_tanh, relu, relu2, sigmoid, softplus };

constexpr int CHUNK = 16;       // A packed matrix's inputs and a cached value are padded to a multiple of this.
constexpr int BLOCK = 32;       // Tokens in a cache block.
constexpr int MOST_INPUTS = 8;  // Activations that one call may take.

// Batch in interface.py, as addresses.
struct Batch {
  const int64_t* slots;         // [tokens]
  const int32_t* query_starts;  // [sequences + 1]
  const int32_t* lengths;       // [sequences]
  const int32_t* block_tables;  // [sequences][table_width]
  int64_t sequences, table_width;
  const float *cos, *sin;  // [tokens][pairs]
  int64_t pairs;           // Of each head's dimensions that are rotated; may be 0.
  const int32_t* key_ends;  // [tokens], or null.
};

// The arguments of one call of a kernel.
struct Call {
  float* inputs[MOST_INPUTS];  // In the order of the Python call. An absent one is null.
  int64_t input_widths[MOST_INPUTS];
  float* output;
  int64_t output_width;  // Floats from one row of the output to the next.
  int64_t rows;
  const int32_t* adapters;  // [rows], or null if every row has adapter 0.
  const Batch* batch;       // Null for a kernel that takes none.
};

// A kernel's struct with its operands filled in, and the function that runs it.
struct Kernel {
  void* operands;
  void (*run)(const void* operands, const Call&);
};

// The operands that Python gave, by name. Addresses, truth values and enums are integers.
struct OperandSource {
  virtual int64_t integer(const char* name, size_t length) = 0;
  virtual double number(const char* name, size_t length) = 0;
};

// How to make a Kernel of one struct.
struct Operation {
  const char* name;
  size_t size;
  void (*fill)(void* operands, OperandSource&);
  void (*run)(const void* operands, const Call&);
};

// All the kernels, as compiled for one instruction set.
struct Variant {
  const char* name;
  int lanes;  // Floats in a vector.
  const Operation* operations;
  size_t operation_count;
};

extern const Variant portable, avx2, avx512, avx512_bf16;

}  // namespace trireme
