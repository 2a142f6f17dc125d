// One vector type and its arithmetic, as wide as the instruction set being compiled.
//
// Every variant's code sits in an unnamed namespace and uses no standard-library template: the
// linker keeps one copy of a shared inline function, and it might be the AVX-512 one.
#pragma once
#include <cstdint>
#include <cstring>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "operands.h"

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

namespace trireme {
namespace {

// ROWS is how many rows of two accumulators fit in the registers beside their operands.
#if defined(__AVX512F__)
constexpr int LANES = 16, ROWS = 12;
#elif defined(__AVX2__)
constexpr int LANES = 8, ROWS = 6;
#else
constexpr int LANES = 4, ROWS = 4;
#endif

#if defined(__AVX512BF16__)
constexpr bool HAS_BFLOAT16_DOTS = true;
#else
constexpr bool HAS_BFLOAT16_DOTS = false;
#endif

typedef float Vec __attribute__((vector_size(LANES * 4)));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t Bits __attribute__((vector_size(LANES * 4)));
typedef uint16_t Halves __attribute__((vector_size(LANES * 2)));

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

constexpr float INF = __builtin_inff();

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec maximum(Vec a, Vec b) { return a > b ? a : b; }

INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int i = 0; i < LANES; ++i) numbers[i] = i;
  return numbers;
}

INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// Folds a vector's lanes pairwise, always in the same order.
template <class F>
INLINE float fold(Vec v, const F& combine) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[LANES / 4];
  std::memcpy(quads, &v, sizeof v);
  for (int half = LANES / 8; half > 0; half /= 2)
    for (int i = 0; i < half; ++i) quads[i] = combine(quads[i], quads[i + half]);
  return combine(combine(quads[0][0], quads[0][2]), combine(quads[0][1], quads[0][3]));
}
INLINE float sum_lanes(Vec v) {
  return fold(v, [](auto a, auto b) { return a + b; });
}
INLINE float max_lanes(Vec v) {
  return fold(v, [](auto a, auto b) { return a > b ? a : b; });
}

// Every other lane of a, from lane FIRST on, and then of b.
template <int FIRST>
INLINE Vec every_other(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_permutex2var_ps(a, (__m512i)(2 * lane_numbers() + FIRST), b);
#elif defined(__AVX2__)
  return (Vec)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps(a, b, FIRST ? 0xdd : 0x88), 0xd8);
#else
  return Vec{a[FIRST], a[FIRST + 2], b[FIRST], b[FIRST + 2]};
#endif
}

// Folds LANES vectors at once, which is far cheaper than one by one. Lane i of the result is that of vector i, and owes
// nothing to the other vectors or to i.
template <int COUNT = LANES, class V, class F>
INLINE V fold_each(const V* vectors, const F& combine) {
  if constexpr (COUNT == 1) {
    return *vectors;
  } else {
    const Vec a = (Vec)fold_each<COUNT / 2>(vectors, combine), b = (Vec)fold_each<COUNT / 2>(vectors + COUNT / 2, combine);
    return combine((V)every_other<0>(a, b), (V)every_other<1>(a, b));
  }
}
INLINE Vec sum_each(const Vec (&vectors)[LANES]) {
  return fold_each(vectors, [](Vec a, Vec b) { return a + b; });
}
template <class V>
INLINE V max_each(const V (&vectors)[LANES]) {
  return fold_each(vectors, [](V a, V b) { return a > b ? a : b; });
}

INLINE Bits widen(const void* halves) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(halves));
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32(read<__m128i>(halves));
#else
  return __builtin_convertvector(read<Halves>(halves), Bits);
#endif
}

INLINE Vec load(const float* from) { return read<Vec>(from); }
INLINE Vec load(const BFloat16* from) { return (Vec)(widen(from) << 16); }
INLINE Vec load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#else
  const Bits half = widen(from), magnitude = half & 0x7fff;
  const Bits finite = (Bits)((Vec)(magnitude << 13) * 0x1p112f);
  return (Vec)((magnitude >= 0x7c00 ? finite | 0x7f800000 : finite) | (half & 0x8000) << 16);
#endif
}

INLINE void store_halves(void* to, Bits bits) {
  const Halves halves = __builtin_convertvector(bits, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

// Narrowing rounds to the nearest value, and ties to even.
INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }
INLINE void store(BFloat16* to, Vec v) {
#if defined(__AVX512BF16__)
  const __m256bh halves = _mm512_cvtneps_pbh(v);  // Subnormals become 0, as the dot products would make them.
  std::memcpy(static_cast<void*>(to), &halves, sizeof halves);
#else
  const Bits bits = (Bits)v;
  store_halves(to, v == v ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Bits{} + 0x7fc0);
#endif
}
INLINE void store(Float16* to, Vec v) {
#if defined(__AVX512F__)
  const __m256i halves = _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(static_cast<void*>(to), &halves, sizeof halves);
#elif defined(__AVX2__)
  const __m128i halves = _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(static_cast<void*>(to), &halves, sizeof halves);
#else
  const Bits bits = (Bits)v & 0x7fffffff;
  const Bits normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Bits subnormal = (Bits)((Vec)bits + 0.5f) - (Bits)splat(0.5f);  // The addition rounds to 2^-24.
  const Bits beyond = v == v ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  const Bits half = (Vec)bits < 0x1p-14f ? subnormal : (Vec)bits < 65536.f ? normal : beyond;
  store_halves(to, half | ((Bits)v >> 16 & 0x8000));
#endif
}

// The first `count` lanes; the others read as zero.
INLINE Vec load(const float* from, int64_t count) {
  if (count >= LANES) return load(from);
  Vec v{};
  for (int i = 0; i < count; ++i) v[i] = from[i];
  return v;
}
INLINE void store(float* to, Vec v, int64_t count) {
  if (count >= LANES) return store(to, v);
  for (int i = 0; i < count; ++i) to[i] = v[i];
}

// e^x to about one part in 10^7. Exactly 1 at 0, and exactly 0 below -87.
INLINE Vec exp(Vec x) {
  constexpr float SHIFT = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  const Vec clamped = x > 88.f ? splat(88.f) : x;
  const Vec shifted = fma(clamped, splat(1.44269504f), splat(SHIFT)), n = shifted - SHIFT;
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), clamped));
  constexpr float TAYLOR[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  Vec sum = splat(1.f / 5040);
  UNROLL for (float term : TAYLOR) sum = fma(sum, r, splat(term));
  return x < -87.f ? Vec{} : sum * (Vec)(((Bits)shifted + 127) << 23);
}

// Calls f with a value of the type that `dtype` names.
template <class F>
INLINE void with_dtype(Dtype dtype, const F& f) {
  if (dtype == Dtype::bfloat16) return f(BFloat16{});
  if (dtype == Dtype::float16) return f(Float16{});
  f(float{});
}

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls f(Count<count>), for a count from 1 to MAX, so that a tile's accumulators can be registers.
template <int MAX, class F>
INLINE void with_count(int64_t count, const F& f) {
  if constexpr (MAX > 1)
    if (count < MAX) return with_count<MAX - 1>(count, f);
  f(Count<MAX>{});
}

}  // namespace
}  // namespace trireme
