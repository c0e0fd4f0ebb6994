// RMSNorm of one row that is held as floats, padded with zeros to whole vectors.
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

// Sums in runs, so that rounding errors do not grow with the width.
inline float sum_of_squares(const float* values, int64_t count) {
  constexpr int64_t kRun = 16 * kLanes;
  double total = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    Vec squares{};
    for (int64_t i = first; i < std::min(count, first + kRun); i += kLanes) {
      squares += load(values + i) * load(values + i);
    }
    total += sum(squares);
  }
  return static_cast<float>(total);
}

inline void normalise(float* values, const float* gains, int64_t width, float eps) {
  const float scale = 1 / std::sqrt(sum_of_squares(values, width) / width + eps);
  for (int64_t i = 0; i < width; i += kLanes) store(values + i, load(values + i) * scale * load(gains + i));
}

}  // namespace ascend
