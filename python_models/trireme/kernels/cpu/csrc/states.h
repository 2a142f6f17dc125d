// Where a recurrent kernel reads and writes its states. kernels/recurrent.py has the rules.
//
// Every such kernel takes a sequence's tokens one by one and keeps its state in float32, so a prompt
// gives the same bits in any chunks.
#pragma once
#include "pool.h"
#include "simd.h"

namespace trireme {
namespace {

struct States {
  float* states;
  int64_t block_stride;  // In floats.
  OPERANDS(states, block_stride)

  // The state that a sequence starts from, or null if that is all zeros.
  INLINE const float* before(const Batch& b, int64_t sequence) const {
    const bool is_new = b.lengths[sequence] == b.query_starts[sequence + 1] - b.query_starts[sequence];
    return is_new ? nullptr : states + b.block_tables[sequence * b.table_width] * block_stride;
  }

  // Where the state after a token is saved, or null if it is not.
  INLINE float* after(const Batch& b, int64_t token) const {
    return b.slots[token] < 0 ? nullptr : states + b.slots[token] * block_stride;
  }

  // Takes one part of a sequence's state through its tokens: f(token, from, to) makes `to` of `from`, which may be
  // the same memory. Between saves the part lies in scratch memory, which stays in the core's first cache.
  template <class F>
  INLINE void carry(const Batch& b, int64_t sequence, int64_t offset, int64_t floats, const F& f) const {
    float* const passing = static_cast<float*>(scratch(Scratch::sums, floats * sizeof(float)));
    const float* from = before(b, sequence);
    from = from ? from + offset : static_cast<float*>(std::memset(passing, 0, floats * sizeof(float)));
    for (int64_t token = b.query_starts[sequence]; token < b.query_starts[sequence + 1]; ++token) {
      float* const saved = after(b, token);
      float* const to = saved ? saved + offset : passing;
      f(token, from, to);
      from = to;
    }
  }
};

}  // namespace
}  // namespace trireme
