// Arithmetic on rows that lie anywhere in memory, in the model's dtype and without padding.
#pragma once
#include "simd.h"

namespace trireme {
namespace {

// The first `count` lanes; the others read as zero.
template <class T>
INLINE Vec load_first(const T* from, int64_t count) {
  if (count >= LANES) return load(from);
  T some[LANES] = {};
  std::memcpy(some, from, count * sizeof(T));
  return load(some);
}

template <class T>
INLINE void widen_row(const T* row, int64_t size, float* y) {
  for (int64_t d = 0; d < size; d += LANES) store(y + d, load_first(row + d, size - d), size - d);
}

template <class T>
INLINE void prefetch_row(const T* row, int64_t size) {
  for (size_t byte = 0; byte < size * sizeof(T); byte += 64) __builtin_prefetch(reinterpret_cast<const char*>(row) + byte, 0, 2);
}

// out[r * out_stride] = query r . row, for R queries that are each padded with zeros to `stride` floats.
template <int R, class T>
INLINE void dot_row(const float* queries, int64_t stride, const T* row, int64_t size, float* out, int64_t out_stride) {
  Vec sums[R] = {};
  const auto add = [&](int64_t d, Vec numbers) {
    UNROLL for (int r = 0; r < R; ++r) sums[r] = fma(load(queries + r * stride + d), numbers, sums[r]);
  };
  int64_t d = 0;
  for (; d + LANES <= size; d += LANES) add(d, load(row + d));
  if (d < size) add(d, load_first(row + d, size - d));
  UNROLL for (int r = 0; r < R; ++r) out[r * out_stride] = sum_lanes(sums[r]);
}

}  // namespace
}  // namespace trireme
