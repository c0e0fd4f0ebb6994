// out = activation(x), times `up` where that is given.
#include "quantize.h"

namespace ascend {
namespace {

// In the order of GATES in ascend_compile/ops/activation.py.
enum Activation { kSilu, kGelu, kGeluTanh, kQuickGelu, kClampedSwiglu, kActivationCount };
constexpr float kClamp = 7;

ASCEND_INLINE Vec times_sigmoid(Vec x, Vec logit) { return x / (1.f + exp(-logit)); }

// x times the normal distribution function, whose tail is formula 7.1.26 of Abramowitz and Stegun.
ASCEND_INLINE Vec gelu(Vec x) {
  const Vec z = (x < 0 ? -x : x) * 0.70710678f, t = 1.f / (1.f + 0.3275911f * z);
  Vec series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = series * t + term;
  const Vec tail = 0.5f * series * t * exp(-z * z);
  return x * (x < 0 ? tail : 1.f - tail);
}

ASCEND_INLINE Vec activate(int activation, Vec x) {
  if (activation == kSilu) return times_sigmoid(x, x);
  if (activation == kClampedSwiglu) x = x > kClamp ? splat(kClamp) : x;
  if (activation >= kQuickGelu) return times_sigmoid(x, 1.702f * x);
  if (activation == kGeluTanh) return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
  return gelu(x);
}

ASCEND_INLINE Vec factor(int activation, Vec up) {
  if (activation != kClampedSwiglu) return up;
  return 1.f + (up > kClamp ? splat(kClamp) : up < -kClamp ? splat(-kClamp) : up);
}

}  // namespace

ASCEND_KERNEL(activation) {
  const Tensor &out = arguments.tensors.at(0), &x = arguments.tensors.at(1), &up = arguments.tensors.at(2);
  const int activation = arguments.scalars.at(0);
  require_float_rows(x);
  const RowOutput output = RowOutput::of(arguments, x);
  require(!up || (up.holds_float_rows() && up.sizes == x.sizes), "activation: the shapes differ");
  require_index(activation, 0, kActivationCount, "activation");

  return [=](Team& team) {
    static thread_local Scratch scratch;
    // A row's scale needs all of the row.
    const int64_t chunk = output.quantizes() ? round_up(x.width() + 1, kLanes) : 256;
    float *values = scratch.get<float>(2 * chunk), *factors = values + chunk;
    const int64_t chunks = ceil_div(x.width(), chunk);
    const Range share = team.share(x.rows() * chunks);
    for (int64_t item = share.begin; item < share.end; ++item) {
      const int64_t row = item / chunks, first = item % chunks * chunk;
      const int64_t count = std::min(chunk, x.width() - first);
      widen(x.dtype, x.row(row) + first * size_of(x.dtype), count, values);
      for (int64_t i = 0; i < count; i += kLanes) store(values + i, activate(activation, load(values + i)));
      if (up) {
        widen(up.dtype, up.row(row) + first * size_of(up.dtype), count, factors);
        for (int64_t i = 0; i < count; i += kLanes)
          store(values + i, load(values + i) * factor(activation, load(factors + i)));
      }
      if (output.quantizes())
        output.write(row, values, x.dtype);
      else
        narrow(values, count, out.dtype, out.row(row) + first * size_of(out.dtype));
    }
  };
}

}  // namespace ascend
