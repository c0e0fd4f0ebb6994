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
template <bool kSquares = false>
inline float sum_of(const float* values, int64_t count) {
  constexpr int64_t kRun = 32 * kLanes;
  const auto term = [](auto value) { return kSquares ? value * value : value; };
  double total = 0;
  int64_t i = 0;
  while (i + 2 * kLanes <= count) {
    Vec even{}, odd{};
    for (const int64_t end = std::min(count, i + kRun); i + 2 * kLanes <= end; i += 2 * kLanes)
      even += term(load(values + i)), odd += term(load(values + i + kLanes));
    total += sum(even + odd);
  }
  for (; i < count; ++i) total += term(values[i]);
  return static_cast<float>(total);
}

inline float norm_scale(const float* values, int64_t width, float eps) {
  return 1 / std::sqrt(sum_of<true>(values, width) / width + eps);
}

inline void normalise(float* values, const float* gains, int64_t width, float eps) {
  const float scale = norm_scale(values, width, eps);
  for (int64_t i = 0; i < width; i += kLanes) store(values + i, load(values + i) * scale * load(gains + i));
}

}  // namespace ascend
