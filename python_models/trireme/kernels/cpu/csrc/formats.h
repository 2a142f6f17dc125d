// Chooses the tiles that read a matrix, by the way in which it is stored.
#pragma once
#include "integer.h"

namespace trireme {
namespace {

template <class F>
struct Format {
  using type = F;
};

// Calls f(Format<F>{}), where F is what Product in linear.h wants.
template <class G>
INLINE void with_format(const Linear& m, const G& f) {
  const Quantization& q = m.quantization;
  if (!q.bits) return with_dtype(m.dtype, [&](auto w) { f(Format<Dense<decltype(w)>>{}); });
#if defined(__AVX2__)
  if (q.integer && q.bits == 4) return f(Format<Integer<4>>{});
  if (q.integer) return f(Format<Integer<8>>{});
#endif
  f(Format<Widened>{});
}

}  // namespace
}  // namespace trireme
