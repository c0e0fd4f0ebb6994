// Vectors of floats for every instruction set. The compiler's vector types do the arithmetic;
// intrinsics appear here alone, where the compiler finds no good code by itself.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstring>
#include <limits>
#include <numeric>
#include <utility>

#include "kernel.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define ASCEND_INLINE inline __attribute__((always_inline))

namespace ascend {

using c10::BFloat16;
using c10::Half;

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Words = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
using Quad = float __attribute__((vector_size(16)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <typename To>
ASCEND_INLINE To read_as(const void* source) {
  To value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

// The compiler would otherwise read the value from memory again at each use.
ASCEND_INLINE void keep_in_register([[maybe_unused]] Vec& value) {
#if defined(__AVX512VL__)
  asm("" : "+v"(value));
#endif
}

// GCC would otherwise regroup a chain of integer sums into more than the registers hold.
ASCEND_INLINE void keep_apart([[maybe_unused]] Ints& sum) {
#if defined(__AVX512VL__) || (defined(__AVX__) && !defined(__AVX512F__))
  asm("" : "+v"(sum));
#endif
}

ASCEND_INLINE Vec splat(float value) { return value - Vec{}; }

ASCEND_INLINE Vec load(const float* source) { return read_as<Vec>(source); }

ASCEND_INLINE Vec load(const BFloat16* source) {
#if defined(__AVX512F__)
  return (Vec)((Bits)_mm512_cvtepu16_epi32(read_as<__m256i>(source)) << 16);
#elif defined(__AVX2__)
  return (Vec)((Bits)_mm256_cvtepu16_epi32(read_as<__m128i>(source)) << 16);
#else
  return (Vec)(__builtin_convertvector(read_as<Shorts>(source), Bits) << 16);
#endif
}

ASCEND_INLINE Vec load(const Half* source) {
#if defined(__AVX512F__)
  return (Vec)_mm512_cvtph_ps(read_as<__m256i>(source));
#elif defined(__AVX2__)
  return (Vec)_mm256_cvtph_ps(read_as<__m128i>(source));
#else
  Vec values;
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = source[lane];
  return values;
#endif
}

ASCEND_INLINE void store(float* target, Vec values) { std::memcpy(target, &values, sizeof values); }

// The nearest bfloat16 is in the high half of each lane, and the even one of two that are as near.
ASCEND_INLINE Bits nearest_bfloat16(Vec values) {
  const Bits bits = (Bits)values;
  return values == values ? bits + 0x7fff + (bits >> 16 & 1) : Bits{} + 0x7fc00000;
}

ASCEND_INLINE void store(BFloat16* target, Vec values) {
  [[maybe_unused]] const Bits bits = nearest_bfloat16(values), wide = bits >> 16;
#if defined(__AVX512BW__)
  constexpr Words kHighHalves{1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
  const __m256i narrow =
      _mm512_castsi512_si256(_mm512_permutexvar_epi16((__m512i)kHighHalves, (__m512i)bits));
#elif defined(__AVX__) && !defined(__AVX512F__)
  const __m128i narrow =
      _mm_packus_epi32(_mm256_castsi256_si128((__m256i)wide), _mm256_extracti128_si256((__m256i)wide, 1));
#else
  const Shorts narrow = __builtin_convertvector(wide, Shorts);
#endif
  std::memcpy(static_cast<void*>(target), &narrow, sizeof narrow);
}

ASCEND_INLINE void store(Half* target, Vec values) {
#if defined(__AVX512F__)
  const __m256i narrow = _mm512_cvtps_ph(values, 0);
  std::memcpy(static_cast<void*>(target), &narrow, sizeof narrow);
#elif defined(__F16C__)
  const __m128i narrow = _mm256_cvtps_ph(values, 0);
  std::memcpy(static_cast<void*>(target), &narrow, sizeof narrow);
#else
  for (int lane = 0; lane < kLanes; ++lane) target[lane] = values[lane];
#endif
}

// Into the second-level cache, which can wait for more lines at once than the first.
ASCEND_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

#if defined(__AVX512BF16__)
constexpr bool kHasPairDot = true;
// Adds to each lane the dot product of that lane's two bfloat16 pairs.
ASCEND_INLINE Vec add_pair_dot(Vec sum, Vec a, Vec b) {
  return (Vec)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b);
}
#else
constexpr bool kHasPairDot = false;
Vec add_pair_dot(Vec sum, Vec a, Vec b);
#endif

#if defined(__AVX512VNNI__)
constexpr bool kHasQuadDot = true;
// Adds to each lane the dot product of that lane's four unsigned and four signed bytes.
ASCEND_INLINE Vec add_quad_dot(Vec sum, Bits unsigned_bytes, Bits signed_bytes) {
  return (Vec)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)unsigned_bytes, (__m512i)signed_bytes);
}
#else
constexpr bool kHasQuadDot = false;
Vec add_quad_dot(Vec sum, Bits unsigned_bytes, Bits signed_bytes);
#endif

ASCEND_INLINE Words load_words(const int8_t* source) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepi8_epi16(read_as<__m256i>(source));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepi8_epi16(read_as<__m128i>(source));
#else
  return __builtin_convertvector(read_as<Bytes>(source), Words);
#endif
}

ASCEND_INLINE Bits load_unsigned(const uint32_t* source) { return read_as<Bits>(source); }

ASCEND_INLINE Bits load_unsigned(const uint8_t* source) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvtepu8_epi32(read_as<__m128i>(source));
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read_as<int64_t>(source)));
#else
  using Narrow = uint8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(read_as<Narrow>(source), Bits);
#endif
}

// For each lane, the dot product of its two pairs of 16-bit integers.
ASCEND_INLINE Ints word_pair_dot(Words a, Words b) {
#if defined(__AVX512F__)
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  // The words are widened bytes, so their products fit.
  const Bits products = (Bits)(a * b);
  return ((Ints)(products << 16) >> 16) + ((Ints)products >> 16);
#endif
}

// The words need not be widened bytes.
ASCEND_INLINE Ints add_word_pair_dot(Ints sum, Words a, Words b) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Ints)((Bits)sum + (Bits)word_pair_dot(a, b));
#else
  const auto low = [](Words words) { return (Ints)((Bits)words << 16) >> 16; };
  return (Ints)((Bits)sum + (Bits)(low(a) * low(b)) + (Bits)(((Ints)a >> 16) * ((Ints)b >> 16)));
#endif
}

ASCEND_INLINE Quad fold(Vec values) {
  Quad sum = read_as<Quad>(&values);
  for (int lane = 4; lane < kLanes; lane += 4) {
    sum += Quad{values[lane], values[lane + 1], values[lane + 2], values[lane + 3]};
  }
  return sum;
}

constexpr auto kEveryLane = std::make_integer_sequence<int, kLanes>();

template <int... kLane>
ASCEND_INLINE Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}

ASCEND_INLINE Ints lane_numbers() { return lane_numbers(kEveryLane); }

template <int... kLane>
ASCEND_INLINE Vec gather(const float* values, const int32_t* indices, std::integer_sequence<int, kLane...>) {
  return Vec{values[indices[kLane]]...};
}

ASCEND_INLINE Vec look_up(Vec table, Ints lanes) {
#if defined(__clang__)
  Vec found;
  for (int lane = 0; lane < kLanes; ++lane) found[lane] = table[lanes[lane]];
  return found;
#else
  return __builtin_shuffle(table, lanes);
#endif
}

template <int... kSource>
ASCEND_INLINE Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kSource...);
#else
  return __builtin_shuffle(a, b, Ints{kSource...});
#endif
}

// Lanes of a and of b in turn, from kFirst on.
template <int kFirst, int... kLane>
ASCEND_INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane % 2 * kLanes + kFirst + kLane / 2)...>(a, b);
}

// Of kLanes vectors.
template <int kLeft = kLanes>
ASCEND_INLINE void transpose(const Vec* source, Vec* target) {
  Vec mixed[kLanes];
#pragma GCC unroll 8
  for (int row = 0; row < kLanes / 2; ++row) {
    mixed[2 * row] = interleave<0>(source[row], source[row + kLanes / 2], kEveryLane);
    mixed[2 * row + 1] = interleave<kLanes / 2>(source[row], source[row + kLanes / 2], kEveryLane);
  }
  if constexpr (kLeft > 2) return transpose<kLeft / 2>(mixed, target);
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) target[row] = mixed[row];
}

// In each group of four lanes, lanes kFirst and kFirst + 1 of a and of b: in turn, or a's two and then b's.
template <int kFirst, bool kInTurn, int... kLane>
ASCEND_INLINE Vec pick(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  constexpr auto source = [](int lane) {
    const int from_b = kInTurn ? lane % 2 : lane % 4 / 2, later = kInTurn ? lane % 4 / 2 : lane % 2;
    return from_b * kLanes + lane / 4 * 4 + kFirst + later;
  };
  return shuffle<source(kLane)...>(a, b);
}

// Four values from `offset` bytes into each of rows[0], rows[step] and so on.
ASCEND_INLINE Vec load_quads(const char* const* rows, int step, int64_t offset) {
  const auto quad = [&](int index) { return read_as<Quad>(rows[index * step] + offset); };
#if defined(__AVX512DQ__)
  return _mm512_insertf32x8(_mm512_castps256_ps512(_mm256_set_m128(quad(1), quad(0))),
                            _mm256_set_m128(quad(3), quad(2)), 1);
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_set_m128(quad(1), quad(0));
#else
  Quad quads[kLanes / 4];
  for (int index = 0; index < kLanes / 4; ++index) quads[index] = quad(index);
  return read_as<Vec>(quads);
#endif
}

// Of four vectors, within each group of four lanes.
ASCEND_INLINE void transpose_quads(const Vec* source, Vec* target) {
  const Vec low[] = {pick<0, true>(source[0], source[1], kEveryLane),
                     pick<0, true>(source[2], source[3], kEveryLane)};
  const Vec high[] = {pick<2, true>(source[0], source[1], kEveryLane),
                      pick<2, true>(source[2], source[3], kEveryLane)};
  target[0] = pick<0, false>(low[0], low[1], kEveryLane),
  target[1] = pick<2, false>(low[0], low[1], kEveryLane);
  target[2] = pick<0, false>(high[0], high[1], kEveryLane),
  target[3] = pick<2, false>(high[0], high[1], kEveryLane);
}

// The sums of four vectors, side by side.
ASCEND_INLINE Quad sum_each(Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = pick<0, true>(a, b, kEveryLane) + pick<2, true>(a, b, kEveryLane);
  const Vec cd = pick<0, true>(c, d, kEveryLane) + pick<2, true>(c, d, kEveryLane);
  return fold(pick<0, false>(ab, cd, kEveryLane) + pick<2, false>(ab, cd, kEveryLane));
}

ASCEND_INLINE float sum(Vec values) {
  const Quad quad = fold(values);
  return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

ASCEND_INLINE float largest_of(Vec values) {
  Quad best = read_as<Quad>(&values);
  for (int lane = 4; lane < kLanes; lane += 4) {
    const Quad other{values[lane], values[lane + 1], values[lane + 2], values[lane + 3]};
    best = other > best ? other : best;
  }
  return std::max(std::max(best[0], best[1]), std::max(best[2], best[3]));
}

inline float largest_or_nan(const float* values, int64_t count) {
  const auto larger = [](auto a, auto b) { return (a > b) | (a != a) ? a : b; };
  Vec best = splat(-kInfinity);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) best = larger(best, load(values + i));
  float result = std::accumulate(values + i, values + count, -kInfinity, larger);
  for (int lane = 0; lane < kLanes; ++lane) result = larger(result, best[lane]);
  return result;
}

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where seven Taylor terms are within an ulp.
// Results below the smallest normal float are 0.
ASCEND_INLINE Vec exp(Vec x) {
  constexpr float kLowest = -87.3f, kHighest = 89.f, kRounder = 0x1.8p23f;
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const Vec bounded = x > kHighest ? splat(kHighest) : x;
  const Vec shifted = bounded * 1.44269504f + kRounder;
  const Vec n = shifted - kRounder;
  const Vec r = bounded - n * kLn2High - n * kLn2Low;
  Vec series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + term;
#if defined(__AVX512DQ__)
  const Vec result = _mm512_scalef_ps(series, n);
#else
  // 2^n in two factors, since n reaches 128.
  const Ints power = (Ints)((Bits)shifted - (Bits)splat(kRounder)), half = power >> 1;
  const Vec result = series * (Vec)((Bits)(half + 127) << 23) * (Vec)((Bits)(power - half + 127) << 23);
#endif
  return x < kLowest ? Vec{} : result;
}

// Near 0 the difference would lose its digits, and the series does not.
ASCEND_INLINE Vec tanh(Vec x) {
  const Vec square = x * x;
  Vec series = splat(62.f / 2835);
  for (float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) series = series * square + term;
  return square < 0.1f ? x * series : 1.f - 2.f / (exp(2.f * x) + 1.f);
}

// Calls `body` with a value of the C++ type of a floating-point dtype.
template <typename Body>
ASCEND_INLINE void with_float_type(DType dtype, Body&& body) {
  if (dtype == DType::kBFloat16) return body(BFloat16());
  if (dtype == DType::kHalf) return body(Half());
  body(float());
}

inline float read_float(DType dtype, const char* address) {
  float value;
  with_float_type(dtype, [&](auto type) { value = *reinterpret_cast<const decltype(type)*>(address); });
  return value;
}

// Copies `count` values to floats, and zeroes the rest of the last vector.
inline void widen(DType dtype, const char* row, int64_t count, float* target) {
  with_float_type(dtype, [&](auto type) {
    const auto* source = reinterpret_cast<const decltype(type)*>(row);
    int64_t index = 0;
#pragma GCC unroll 4
    for (; index + kLanes <= count; index += kLanes) store(target + index, load(source + index));
    if (index < count) store(target + index, Vec{});
    for (; index < count; ++index) target[index] = source[index];
  });
}

template <typename T>
ASCEND_INLINE void narrow(const float* source, int64_t count, T* target) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) store(target + index, load(source + index));
  for (; index < count; ++index) target[index] = source[index];
}

inline void narrow(const float* source, int64_t count, DType dtype, char* row) {
  with_float_type(dtype, [&]<typename T>(T) { narrow(source, count, reinterpret_cast<T*>(row)); });
}

// How many rows of this width are worth a thread of their own.
constexpr int64_t row_grain(int64_t width) { return ceil_div(2048, std::max<int64_t>(width, 1)); }

}  // namespace ascend
