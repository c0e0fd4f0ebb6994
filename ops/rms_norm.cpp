// RMSNorm over the last dimension, after an optional residual add. With a `centred` row and a bias, it is
// LayerNorm.
#include "norm.h"
#include "quantize.h"

namespace ascend {

namespace {

// values = x + residual, which is stored as the total too if that is wanted.
template <typename T>
void add_row(const T* x, const T* residual, int64_t width, T* total, float* values) {
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec sum = load(x + i) + load(residual + i);
    store(values + i, sum);
    if (total) store(total + i, sum);
  }
}

template <typename Source, typename T>
void write_normalised(const Source* values, float scale, const float* gains, const float* biases,
                      int64_t width, T* out) {
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec scaled = load(values + i) * scale * load(gains + i);
    store(out + i, biases ? scaled + load(biases + i) : scaled);
  }
}

// Centres the row, and gives what normalises it. Gives nothing, and spoils the row, if floats do not suffice.
std::optional<float> centre(float* values, int64_t width, float eps) {
  const float mean = sum_of(values, width) / width;
#pragma GCC unroll 2
  for (int64_t i = 0; i < width; i += kLanes) store(values + i, load(values + i) - mean);
  const float variance = sum_of_squares(values, width) / width;
  return are_accurate(mean, variance) ? std::optional(1 / std::sqrt(variance + eps)) : std::nullopt;
}

void standardise_in_double(float* values, int64_t width, float eps) {
  const double mean = mean_in_double(values, width);
  const double scale = 1 / std::sqrt(squared_distances_in_double(values, width, mean) / width + eps);
  for (int64_t i = 0; i < width; ++i) values[i] = (values[i] - mean) * scale;
}

}  // namespace

ASCEND_KERNEL(rms_norm) {
  const Tensor &x = arguments.tensor("x"), &weight = arguments.optional_tensor("weight");
  const Tensor &residual = arguments.optional_tensor("residual"), &total = arguments.optional_tensor("total");
  const float eps = arguments.scalar("eps"), weight_offset = arguments.scalar("weight_offset");
  const Tensor& bias = arguments.optional_tensor("bias");
  const bool centred = arguments.scalar_or("centred", false);
  require_float_rows(x);
  const RowOutput output = RowOutput::of(arguments, x);
  if (residual) {
    require_float_rows(residual, total ? total : x);
    require(residual.sizes == x.sizes && (!total || total.sizes == x.sizes),
            "rms_norm: wrong residual shape");
  }
  require_norm_weight(weight, x.width());
  require_norm_weight(bias, x.width());

  // Rows of whole vectors in one dtype are read and written with no copy between.
  const Tensor& out = arguments.tensor("out");
  const bool adds_directly =
      residual && x.width() % kLanes == 0 && residual.dtype == x.dtype && (!total || total.dtype == x.dtype);
  const bool writes_directly = x.width() % kLanes == 0 && !output.quantizes();
  const bool reads_directly = writes_directly && !residual && !centred && out.dtype == x.dtype;

  return [=](Team& team) {
    static thread_local Scratch scratch;
    const int64_t width = x.width(), padded = round_up(width, kLanes);
    const Range rows = team.share(x.rows(), row_grain(width));
    if (rows.begin == rows.end) return;
    float* values = scratch.get<float>(4 * padded);
    float *addend = values + padded, *gains = addend + padded, *biases = gains + padded;
    if (bias) widen(bias.dtype, bias.data, width, biases);
    load_gains(weight, weight_offset, width, gains);

    const auto read = [&](int64_t row) __attribute__((always_inline)) {
      if (adds_directly) {
        with_float_type(x.dtype, [&]<typename T>(T) {
          add_row(x.row_as<T>(row), residual.row_as<T>(row), width, total ? total.row_as<T>(row) : nullptr,
                  values);
        });
      } else {
        widen(x.dtype, x.row(row), width, values);
      }
      if (residual && !adds_directly) {
        widen(residual.dtype, residual.row(row), width, addend);
        for (int64_t i = 0; i < width; i += kLanes) store(values + i, load(values + i) + load(addend + i));
        if (total) narrow(values, width, total.dtype, total.row(row));
      }
    };

    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if (reads_directly) {
        with_float_type(x.dtype, [&]<typename T>(T) {
          const T* source = x.row_as<T>(row);
          write_normalised(source, norm_scale(source, width, eps), gains, bias ? biases : nullptr, width,
                           out.row_as<T>(row));
        });
        continue;
      }
      read(row);
      std::optional<float> scale = centred ? centre(values, width, eps) : norm_scale(values, width, eps);
      if (!scale) {
        read(row);
        standardise_in_double(values, width, eps);
        scale = 1;
      }
      if (writes_directly) {
        with_float_type(out.dtype, [&]<typename T>(T) {
          write_normalised(values, *scale, gains, bias ? biases : nullptr, width, out.row_as<T>(row));
        });
        continue;
      }
      scale_row(values, *scale, gains, width);
      for (int64_t i = 0; bias && i < width; i += kLanes)
        store(values + i, load(values + i) + load(biases + i));
      output.write(row, {0, x.width()}, values, x.dtype, team.alone());
    }
  };
}

}  // namespace ascend
