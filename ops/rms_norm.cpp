// RMSNorm over the last dimension, after an optional residual add.
#include <cmath>

#include "simd.h"

namespace ascend {
namespace {

// Sums in runs, so that rounding errors do not grow with the width.
float sum_of_squares(const float* values, int64_t count) {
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

}  // namespace

ASCEND_KERNEL(rms_norm) {
  const auto& tensors = arguments.tensors;
  const Tensor &out = tensors.at(0), &total = tensors.at(1);
  const Tensor &x = tensors.at(2), &residual = tensors.at(3), &weight = tensors.at(4);
  const float eps = arguments.scalars.at(0), weight_offset = arguments.scalars.at(1);
  require_float_rows(out, x);
  require(out.sizes == x.sizes, "rms_norm: wrong output shape");
  if (residual) {
    require_float_rows(residual, total);
    require(residual.sizes == x.sizes && total.sizes == x.sizes, "rms_norm: wrong residual shape");
  }
  require(!weight || (weight.holds_float_rows() && weight.sizes == std::vector{x.width()}),
          "rms_norm: wrong weight");

  return [=](Team& team) {
    static thread_local Scratch scratch;
    const int64_t width = x.width(), padded = round_up(width, kLanes);
    const Range rows = team.share(x.rows(), row_grain(width));
    if (rows.begin == rows.end) return;
    float* values = scratch.get<float>(3 * padded);
    float *addend = values + padded, *gains = addend + padded;
    if (weight) widen(weight.dtype, weight.data, width, gains);
    for (int64_t i = 0; i < width; i += kLanes)
      store(gains + i, weight ? load(gains + i) + weight_offset : splat(1));

    for (int64_t row = rows.begin; row < rows.end; ++row) {
      widen(x.dtype, x.row(row), width, values);
      if (residual) {
        widen(residual.dtype, residual.row(row), width, addend);
        for (int64_t i = 0; i < width; i += kLanes) store(values + i, load(values + i) + load(addend + i));
        narrow(values, width, total.dtype, total.row(row));
      }
      const float scale = 1 / std::sqrt(sum_of_squares(values, width) / width + eps);
      for (int64_t i = 0; i < width; i += kLanes)
        store(values + i, load(values + i) * scale * load(gains + i));
      narrow(values, width, out.dtype, out.row(row));
    }
  };
}

}  // namespace ascend
