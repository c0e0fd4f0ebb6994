// Rotary position embedding of the leading channels of each row; the others pass through.
// An RMSNorm of the row may come first.
#include "norm.h"

namespace ascend {

// As in ascend_compile/ops/rotary.py.
enum RopeStyle { kNeox, kInterleaved, kInterleavedToNeox };

// NeoX style, for halves that are whole vectors.
template <typename From, typename To>
static void rotate_halves(const From* x, const float* cosines, const float* sines, int64_t half, To* out) {
  for (int64_t i = 0; i < half; i += kLanes) {
    const Vec low = load(x + i), high = load(x + half + i);
    store(out + i, low * load(cosines + i) - high * load(sines + i));
    store(out + half + i, high * load(cosines + half + i) + low * load(sines + half + i));
  }
}

ASCEND_KERNEL(rope) {
  const Tensor &out = arguments.tensor("out"), &x = arguments.tensor("x");
  const Tensor &cos = arguments.tensor("cos"), &sin = arguments.tensor("sin");
  const int rope_style = arguments.scalar("rope_style");
  const bool normed = arguments.scalar_or("normed", false);
  const Tensor& weight = arguments.optional_tensor("weight");
  const float eps = arguments.scalar_or("eps", 0), weight_offset = arguments.scalar_or("weight_offset", 0);
  require_float_rows(out, x, cos, sin);
  require(out.sizes == x.sizes && sin.sizes == cos.sizes && cos.rows() == x.rows(),
          "rope: the shapes differ");
  require(cos.width() % 2 == 0 && cos.width() <= x.width(), "rope: wrong number of rotated channels");
  require_norm_weight(weight, x.width());

  const bool rotates_directly = rope_style == kNeox && cos.width() == x.width() &&
                                x.width() % (2 * kLanes) == 0 && out.dtype == x.dtype;

  return [=](Team& team) {
    static thread_local Scratch scratch;
    const int64_t width = x.width(), rotated = cos.width(), half = rotated / 2,
                  padded = round_up(width, kLanes);
    float* __restrict values = scratch.get<float>(5 * padded);
    float* __restrict partners = values + padded;
    float *cosines = partners + padded, *sines = cosines + padded, *gains = sines + padded;
    if (normed) load_gains(weight, weight_offset, width, gains);
    const char *loaded_cos = nullptr, *loaded_sin = nullptr;
    const Range rows = team.share(x.rows(), row_grain(width));
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      // The heads of a token share their angles.
      if (const char* next = cos.row(row); next != loaded_cos)
        widen(cos.dtype, loaded_cos = next, rotated, cosines);
      if (const char* next = sin.row(row); next != loaded_sin)
        widen(sin.dtype, loaded_sin = next, rotated, sines);
      if (normed || !rotates_directly) widen(x.dtype, x.row(row), width, values);
      if (normed) scale_row(values, norm_scale(values, width, eps), gains, width);
      if (rotates_directly) {
        with_float_type(x.dtype, [&]<typename T>(T) {
          normed ? rotate_halves(values, cosines, sines, half, out.row_as<T>(row))
                 : rotate_halves(x.row_as<T>(row), cosines, sines, half, out.row_as<T>(row));
        });
        continue;
      }
      if (rope_style == kInterleavedToNeox) {
        for (int64_t i = 0; i < half; ++i)
          partners[i] = values[2 * i], partners[i + half] = values[2 * i + 1];
        std::copy_n(partners, rotated, values);
      }
      if (rope_style == kInterleaved) {
        for (int64_t i = 0; i < rotated; i += 2) partners[i] = -values[i + 1], partners[i + 1] = values[i];
      } else {
        for (int64_t i = 0; i < half; ++i) partners[i] = -values[i + half], partners[i + half] = values[i];
      }
      for (int64_t i = 0; i < rotated; ++i) values[i] = values[i] * cosines[i] + partners[i] * sines[i];
      narrow(values, width, out.dtype, out.row(row));
    }
  };
}

}  // namespace ascend
