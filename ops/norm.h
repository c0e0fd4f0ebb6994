// Norms of one row that is held as floats, padded with zeros to whole vectors.
#pragma once

#include <cmath>

#include "simd.h"

namespace ascend {

inline void require_norm_weight(const Tensor& weight, int64_t width) {
  require(!weight || (weight.holds_float_rows() && weight.sizes == std::vector{width}),
          "rms_norm: wrong weight");
}

inline void load_gains(const Tensor& weight, float offset, int64_t width, float* gains) {
  if (weight) widen(weight.dtype, weight.data, width, gains);
  for (int64_t i = 0; i < width; i += kLanes) store(gains + i, weight ? load(gains + i) + offset : splat(1));
}

// Sums in runs, so that rounding errors do not grow with the width, and two vectors at a time, so that one
// addition need not wait for the last.
template <typename T, typename Term>
ASCEND_INLINE double sum_of(const T* values, int64_t count, Term term) {
  constexpr int64_t kRun = 32 * kLanes;
  double total = 0;
  int64_t i = 0;
  while (i + 2 * kLanes <= count) {
    Vec even{}, odd{};
    for (const int64_t end = std::min(count, i + kRun); i + 2 * kLanes <= end; i += 2 * kLanes)
      even += term(load(values + i)), odd += term(load(values + i + kLanes));
    total += sum(even + odd);
  }
  for (; i < count; ++i) total += term(float(values[i]));
  return total;
}

inline float sum_of(const float* values, int64_t count) {
  return sum_of(values, count, [](auto value) { return value; });
}

template <typename T>
float sum_of_squares(const T* values, int64_t count) {
  return sum_of(values, count, [](auto value) { return value * value; });
}

// Whether sums of floats gave these moments well. They do not where squares overflow or vanish, nor in a row
// so flat that the mean's rounding is much of its deviation. Such rows are rare, and are summed in double.
inline bool are_accurate(float mean, float variance) {
  return variance > 0x1p-100f && variance < kInfinity && mean * mean <= 4096 * variance;
}

// It is exact for equal values.
inline double mean_in_double(const float* values, int64_t count) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < count; ++i) total += values[i];
  return total / count;
}

inline double squared_distances_in_double(const float* values, int64_t count, double mean) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < count; ++i) total += (values[i] - mean) * (values[i] - mean);
  return total;
}

template <typename T>
float norm_scale(const T* values, int64_t width, float eps) {
  return 1 / std::sqrt(sum_of_squares(values, width) / width + eps);
}

inline void scale_row(float* values, float scale, const float* gains, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) store(values + i, load(values + i) * scale * load(gains + i));
}

}  // namespace ascend
