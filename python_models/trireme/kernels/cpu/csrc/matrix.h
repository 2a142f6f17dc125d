// A weight matrix as the products read it. panels.py lays it out.
#pragma once
#include "operands.h"

namespace trireme {
namespace {

constexpr int RUN = 32;  // Inputs of a quantized matrix that are packed together.

enum class Byte { none, int8, e4m3, e5m2, e8m0 };  // The types of number that take one byte.

// The layout of packed.py, in panels. Four neighbouring bytes of an output's codes share 32 bits, unless the codes
// are floats, which lie as [inputs][panel width].
struct Quantization {
  int64_t bits;         // 0 if the matrix is not quantized.
  int64_t runs, spans;  // A run is one span of inputs that share a scale, or two.
  int64_t groups, super_group_count;
  Byte float_type;                             // Of the codes.
  Byte scale_type;                             // Of the next three. With none, they have the matrix's dtype.
  const void *scales, *zeros, *minimums;       // [panels][groups][panel width]. The last two may be null.
  const float *super_scales, *super_minimums;  // [panels][super_group_count][panel width], or null.
  const int32_t* super_groups;                 // [groups]
  const int32_t* run_groups;                   // [runs][spans]
  const int32_t* columns;                      // [runs * RUN], or null if the inputs are in order.
  const float* book;                           // 16 values, or null.
  const float* factors;                        // For each input, or null.
  bool integer;  // Whether the inputs may be rounded to 8 bits, for the integer dot products. A book is then E2M1.
  OPERANDS(bits, runs, spans, groups, super_group_count, float_type, scale_type, scales, zeros, minimums, super_scales,
           super_minimums, super_groups, run_groups, columns, book, factors, integer)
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
