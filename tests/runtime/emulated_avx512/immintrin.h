// The AVX-512 intrinsics that simd.h uses, from Intel's definitions, so that their path runs on any CPU.
#pragma once

#include <c10/util/Half.h>

#include <bit>
#include <cstdint>

using __m128i = uint8_t __attribute__((vector_size(16)));
using __m256i = uint16_t __attribute__((vector_size(32)));
using __m512i = uint32_t __attribute__((vector_size(64)));
using __m512bh = uint16_t __attribute__((vector_size(64)));
using __m512 = float __attribute__((vector_size(64)));

inline __m512i _mm512_cvtepu16_epi32(__m256i values) { return __builtin_convertvector(values, __m512i); }

inline __m512i _mm512_cvtepu8_epi32(__m128i values) { return __builtin_convertvector(values, __m512i); }

inline __m512 _mm512_cvtph_ps(__m256i values) {
  __m512 wide;
  for (int lane = 0; lane < 16; ++lane) wide[lane] = c10::Half(values[lane], c10::Half::from_bits());
  return wide;
}

inline __m256i _mm512_cvtps_ph(__m512 values, int) {
  __m256i narrow;
  for (int lane = 0; lane < 16; ++lane) narrow[lane] = c10::Half(values[lane]).x;
  return narrow;
}

inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  const auto widen = [](uint32_t bits) { return std::bit_cast<float>(bits << 16); };
  for (int index = 31; index >= 0; --index) sum[index / 2] += widen(a[index]) * widen(b[index]);
  return sum;
}

inline __m512i _mm512_cvtepi8_epi16(__m256i values) {
  using Bytes = int8_t __attribute__((vector_size(32)));
  using Words = int16_t __attribute__((vector_size(64)));
  return (__m512i) __builtin_convertvector((Bytes)values, Words);
}

inline __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  for (int lane = 0; lane < 16; ++lane) {
    a[lane] = int16_t(a[lane]) * int16_t(b[lane]) + int16_t(a[lane] >> 16) * int16_t(b[lane] >> 16);
  }
  return a;
}
