// RMSNorm over the last dimension, after an optional residual add. With a `centred` row and a bias, it is
// LayerNorm.
#include "norm.h"
#include "quantize.h"

namespace ascend {

ASCEND_KERNEL(rms_norm) {
  const Tensor &x = arguments.tensor("x"), &weight = arguments.optional_tensor("weight");
  const Tensor &residual = arguments.optional_tensor("residual"), &total = arguments.optional_tensor("total");
  const float eps = arguments.scalar("eps"), weight_offset = arguments.scalar("weight_offset");
  const Tensor& bias = arguments.optional_tensor("bias");
  const bool centred = arguments.scalar_or("centred", false);
  require_float_rows(x);
  const RowOutput output = RowOutput::of(arguments, x);
  if (residual) {
    require_float_rows(residual, total);
    require(residual.sizes == x.sizes && total.sizes == x.sizes, "rms_norm: wrong residual shape");
  }
  require_norm_weight(weight, x.width());
  require_norm_weight(bias, x.width());

  return [=](Team& team) {
    static thread_local Scratch scratch;
    const int64_t width = x.width(), padded = round_up(width, kLanes);
    const Range rows = team.share(x.rows(), row_grain(width));
    if (rows.begin == rows.end) return;
    float* values = scratch.get<float>(4 * padded);
    float *addend = values + padded, *gains = addend + padded, *biases = gains + padded;
    if (bias) widen(bias.dtype, bias.data, width, biases);
    load_gains(weight, weight_offset, width, gains);

    for (int64_t row = rows.begin; row < rows.end; ++row) {
      widen(x.dtype, x.row(row), width, values);
      if (residual) {
        widen(residual.dtype, residual.row(row), width, addend);
        for (int64_t i = 0; i < width; i += kLanes) store(values + i, load(values + i) + load(addend + i));
        narrow(values, width, total.dtype, total.row(row));
      }
      if (centred) {
        const float mean = sum_of(values, width) / width;
        for (int64_t i = 0; i < width; i += kLanes) store(values + i, load(values + i) - mean);
      }
      normalise(values, gains, width, eps);
      for (int64_t i = 0; bias && i < width; i += kLanes)
        store(values + i, load(values + i) + load(biases + i));
      output.write(row, {0, x.width()}, values, x.dtype, team.alone());
    }
  };
}

}  // namespace ascend
