// A weight matrix as the products read it. panels.py lays it out.
#pragma once
#include "operands.h"

namespace trireme {
namespace {

constexpr int RUN = 32;  // Inputs of a quantized matrix that are sure to share a scale.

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
  OPERANDS(bits, runs, groups, scales, zeros, run_groups, columns, book, factors, integer)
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
  OPERANDS(weight, bias, dtype, inputs, outputs, activation, gated, quantization)

  void run(const Call& call) const;  // Takes x and a residual. See linear.h.
};

}  // namespace
}  // namespace trireme
