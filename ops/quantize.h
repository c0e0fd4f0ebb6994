// Where a kernel's rows go: to floats, or to int8 by one given scale or by a scale found for each row.
#pragma once

#include "simd.h"

namespace ascend {

struct RowOutput {
  Tensor out, row_scales, given_scale;
  float quant_min = -128, min_scale = 0;

  // From the operand `out`. An int8 one comes with `scale` or `row_scales`, `quant_min` and `min_scale`.
  static RowOutput of(const Arguments& arguments, const Tensor& like);
  bool quantizes() const { return out.dtype == DType::kInt8; }
  // Each thread of the team brings some of the row's columns. `values` is padded to whole vectors, and is
  // overwritten. They are rounded to `dtype` before they are quantised, so that fusing changes no result.
  void write(int64_t row, Range columns, float* values, DType dtype, Team team) const;
};

}  // namespace ascend
