// Chooses the tiles that read a matrix, by the way in which it is stored.
#pragma once
#include "grouped_integer.h"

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
  // Only the shapes that checkpoints commonly have get integer tiles, as each takes long to compile.
  if (q.integer && q.spans == 1) {
    if (q.book) return f(Format<Integer<Kind::e2m1, 4>>{});
    const bool plain = q.scale_type == Byte::none && !q.minimums && !q.super_scales;
#if defined(__AVX512F__)
    if (plain && q.groups < q.runs && q.bits == 4) return f(Format<GroupedInteger<4>>{});
    if (plain && q.groups < q.runs && q.bits == 8) return f(Format<GroupedInteger<8>>{});
#endif
    if (plain && q.bits == 4) return f(Format<Integer<Kind::plain, 4>>{});
    if (plain && q.bits == 8) return f(Format<Integer<Kind::plain, 8>>{});
    if (q.bits == 4) return f(Format<Integer<Kind::general, 4>>{});
    if (q.bits == 5) return f(Format<Integer<Kind::general, 5>>{});
  }
  if (q.integer && q.spans == 2) {
    if (q.book) return f(Format<Integer<Kind::e2m1, 4, 2>>{});
    if (q.bits == 4) return f(Format<Integer<Kind::general, 4, 2>>{});
    if (q.bits == 6) return f(Format<Integer<Kind::general, 6, 2>>{});
  }
#endif
  f(Format<Widened>{});
}

}  // namespace
}  // namespace trireme
