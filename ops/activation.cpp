// out = activation(x), times `up` where that is given.
#include "quantize.h"

namespace ascend {
namespace {

// In the order of GATES in ascend_compile/ops/activation.py.
enum Activation { kSilu, kGelu, kGeluTanh, kQuickGelu, kClampedSwiglu, kActivationCount };
constexpr float kClamp = 7;
constexpr int64_t kChunk = 256;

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

// At most kChunk channels of a row, as floats that fill whole vectors.
void activate_part(int activation, const Tensor& x, const Tensor& up, int64_t row, int64_t first,
                   int64_t count, float* values) {
  alignas(64) float factors[kChunk];
  widen(x.dtype, x.row(row) + first * size_of(x.dtype), count, values);
  if (up) widen(up.dtype, up.row(row) + first * size_of(up.dtype), count, factors);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec gate = activate(activation, load(values + i));
    store(values + i, up ? gate * factor(activation, load(factors + i)) : gate);
  }
}

}  // namespace

ASCEND_KERNEL(activation) {
  const Tensor &out = arguments.tensor("out"), &x = arguments.tensor("x"),
               &up = arguments.optional_tensor("up");
  const int activation = arguments.scalar("activation");
  require_float_rows(x);
  const RowOutput output = RowOutput::of(arguments, x);
  require(!up || (up.holds_float_rows() && up.sizes == x.sizes), "activation: the shapes differ");
  require_index(activation, 0, kActivationCount, "activation");

  return [=](Team& team) {
    static thread_local Scratch scratch;
    const int64_t width = x.width(), chunks = ceil_div(width, kChunk);
    if (!output.quantizes()) {
      alignas(64) float values[kChunk];
      const Range items = team.share(x.rows() * chunks);
      for (int64_t item = items.begin; item < items.end; ++item) {
        const int64_t row = item / chunks, first = item % chunks * kChunk,
                      count = std::min(kChunk, width - first);
        activate_part(activation, x, up, row, first, count, values);
        narrow(values, count, out.dtype, out.row(row) + first * size_of(out.dtype));
      }
      return;
    }
    // A row's scale needs all of the row, so only a single long row is worth splitting.
    const bool splits = x.rows() == 1 && row_grain(width / team.size) == 1;
    const Range rows = splits ? Range{0, 1} : team.share(x.rows());
    const Range columns = splits ? team.share(width, kChunk) : Range{0, width};
    float* values = scratch.get<float>(chunks * kChunk);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t first = columns.begin; first < columns.end; first += kChunk)
        activate_part(activation, x, up, row, first, std::min(kChunk, width - first),
                      values + first - columns.begin);
      output.write(row, columns, values, x.dtype, splits ? team : team.alone());
    }
  };
}

}  // namespace ascend
