// SIMD vectors as wide as the processor's (AVX-512, AVX2 or portable), and arithmetic on them.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#ifdef __AVX512BW__
#define VECTOR_BITS 512
#else
#define VECTOR_BITS 256
#endif
#else
#define VECTOR_BITS 128
#endif

#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE
#define UNROLLED _Pragma("GCC unroll 16")

using Index = int64_t;
constexpr int LANES = VECTOR_BITS / 32;
constexpr float NEG_INF = -std::numeric_limits<float>::infinity();  // a masked key's score

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using UInts = uint32_t __attribute__((vector_size(4 * LANES)));
using Shorts = uint16_t __attribute__((vector_size(2 * LANES)));
struct BFloat { uint16_t bits; };
struct Half { uint16_t bits; };

constexpr Index ceil_div(Index n, Index unit) { return (n + unit - 1) / unit; }
constexpr Index round_up(Index n, Index unit) { return ceil_div(n, unit) * unit; }
constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a > b ? a : b; }

// Reads a value of type `To` from memory that may be unaligned.
template <class To>
INLINE To load_as(const void* place) {
  To value;
  std::memcpy(&value, place, sizeof value);
  return value;
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

// Returns a * b + c, fused. The compiler's own contraction is switched off, so that rotary
// embedding rounds as it does in PyTorch.
INLINE Floats fmadd(Floats a, Floats b, Floats c) {
#if VECTOR_BITS == 512
  return _mm512_fmadd_ps(a, b, c);
#elif VECTOR_BITS == 256
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// Keeps a vector in a register. GCC would otherwise load it again for each use.
INLINE Floats in_register(Floats x) {
#if VECTOR_BITS > 128
  asm("" : "+v"(x));
#endif
  return x;
}

// `load` converts any dtype to fp32, and `store` rounds back to the nearest value.
INLINE Floats load(const float* from) { return load_as<Floats>(from); }
INLINE void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }

INLINE Floats load(const BFloat* from) {
#if VECTOR_BITS == 512
  return Floats(UInts(_mm512_cvtepu16_epi32(load_as<__m256i>(from))) << 16);
#elif VECTOR_BITS == 256
  return Floats(UInts(_mm256_cvtepu16_epi32(load_as<__m128i>(from))) << 16);
#else
  return Floats(__builtin_convertvector(load_as<Shorts>(from), UInts) << 16);
#endif
}

INLINE void store(BFloat* to, Floats x) {
#ifdef __AVX512BF16__
  auto narrow = _mm512_cvtneps_pbh(x);
#else
  UInts to_even = (UInts(x) + 0x7fff + (UInts(x) >> 16 & 1)) >> 16;
  to_even = x == x ? to_even : UInts{} + 0x7fc0;
#if VECTOR_BITS == 256
  const auto wide = __m256i(to_even);
  auto narrow = _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
#else
  auto narrow = __builtin_convertvector(to_even, Shorts);
#endif
#endif
  std::memcpy(to, &narrow, sizeof narrow);
}

INLINE Floats load(const Half* from) {
#if VECTOR_BITS == 512
  return _mm512_cvtph_ps(load_as<__m256i>(from));
#elif VECTOR_BITS == 256
  return _mm256_cvtph_ps(load_as<__m128i>(from));
#else
  Floats wide;
  for (int i = 0; i < LANES; i++) wide[i] = load_as<_Float16>(from + i);
  return wide;
#endif
}

INLINE void store(Half* to, Floats x) {
#if VECTOR_BITS == 512
  auto narrow = _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif VECTOR_BITS == 256
  auto narrow = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
  _Float16 narrow[LANES];
  for (int i = 0; i < LANES; i++) narrow[i] = x[i];
#endif
  std::memcpy(to, &narrow, sizeof narrow);
}

INLINE Floats load(const bool* from) {
#if VECTOR_BITS == 512
  return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(load_as<__m128i>(from)));
#elif VECTOR_BITS == 256
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(from))));
#else
  return Floats{float(from[0]), float(from[1]), float(from[2]), float(from[3])};
#endif
}

// Loads up to `count` values that lie `step` apart, and fills the other lanes with zeros.
template <class T>
__attribute__((noinline)) Floats gather(const T* from, Index count, Index step) {
  T values[LANES] = {};
  for (Index i = 0; i < min(count, LANES); i++) values[i] = from[i * step];
  return load(values);
}

template <class T>
INLINE Floats load(const T* from, Index count) {
  return __builtin_expect(count >= LANES, 1) ? load(from) : gather(from, count, 1);
}

// Calls `use(start, count)` for each `span` of a row. Only the last call has a varying count.
template <Index span = LANES, class Use>
INLINE void for_each_vector(Index width, Use use) {
  Index start = 0;
  for (; start + span <= width; start += span) use(start, span);
  if (start < width) use(start, width - start);
}

template <int first, int... lane>
INLINE Floats alternate(Floats a, Floats b, std::integer_sequence<int, lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * lane + first)...);
#else
  return __builtin_shuffle(a, b, Ints{(2 * lane + first)...});
#endif
}

// Return the even or the odd lanes of `a`, followed by those of `b`.
INLINE Floats evens(Floats a, Floats b) {
  return alternate<0>(a, b, std::make_integer_sequence<int, LANES>{});
}
INLINE Floats odds(Floats a, Floats b) {
  return alternate<1>(a, b, std::make_integer_sequence<int, LANES>{});
}

INLINE Ints iota() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_as<Ints>(numbers);
}

INLINE float reduce_add(Floats x) {
  UNROLLED for (int n = LANES; n > 1; n /= 2) x = evens(x, x) + odds(x, x);
  return x[0];
}

INLINE float reduce_max(Floats x) {
  UNROLLED for (int n = LANES; n > 1; n /= 2) x = maximum(evens(x, x), odds(x, x));
  return x[0];
}

// Returns a vector whose lane i is the sum of vectors[i].
template <int count = LANES>
INLINE Floats reduce_add_each(const Floats* vectors) {
  if constexpr (count == 1) {
    return vectors[0];
  } else {
    Floats a = reduce_add_each<count / 2>(vectors);
    Floats b = reduce_add_each<count / 2>(vectors + count / 2);
    return evens(a, b) + odds(a, b);
  }
}

INLINE void transpose(Floats (&square)[LANES]) {
  UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
    Floats next[LANES];
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
      next[i] = evens(square[2 * i], square[2 * i + 1]);
      next[i + LANES / 2] = odds(square[2 * i], square[2 * i + 1]);
    }
    UNROLLED for (int i = 0; i < LANES; i++) square[i] = next[i];
  }
}

// Returns e^x as 2^n e^r, with a Taylor series for |r| <= ln(2) / 2. It is exactly 0 below -87.
INLINE Floats fast_exp(Floats x) {
  constexpr float rounder = 12582912;  // 1.5 * 2^23: adding it leaves n in the lowest bits
  x = x > 88.f ? splat(88) : x;
  Floats shifted = fmadd(x, splat(1.44269504f), splat(rounder)), n = shifted - rounder;
  Floats r = fmadd(n, splat(2.12194440e-4f), fmadd(n, splat(-0.693359375f), x));
  Floats series = splat(1.f / 720);
  constexpr float terms[] = {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  UNROLLED for (float term : terms) series = fmadd(series, r, splat(term));
  return x < -87.f ? Floats{} : series * Floats((UInts(shifted) + 127) << 23);
}

// Returns tanh(x). Near zero the quotient would cancel, so a Taylor series takes over.
INLINE Floats fast_tanh(Floats x) {
  const Floats power = fast_exp(-2 * x), square = x * x;
  Floats series = splat(62.f / 2835);
  constexpr float terms[] = {-17.f / 315, 2.f / 15, -1.f / 3, 1.f};
  UNROLLED for (float term : terms) series = fmadd(series, square, splat(term));
  return square < 0.0625f ? x * series : (1 - power) / (1 + power);
}
