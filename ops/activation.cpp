// out = activation(x), times `up` where that is given.
#include "activation.h"

#include "quantize.h"

namespace ascend {
namespace {

constexpr int64_t kChunk = 256;

ASCEND_INLINE Vec factor(int activation, Vec up) {
  if (activation != kClampedSwiglu) return up;
  return 1.f + (up > kClamp ? splat(kClamp) : up < -kClamp ? splat(-kClamp) : up);
}

// For whole vectors of one dtype, which need no copy as floats.
template <int kActivation, typename T, typename Out>
void activate_directly(const T* x, const T* up, int64_t count, Out* out) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec gate = activate(kActivation, load(x + i));
    store(out + i, up ? gate * factor(kActivation, load(up + i)) : gate);
  }
}

// At most kChunk channels of a row.
template <typename Out>
void activate_part(int activation, const Tensor& x, const Tensor& up, int64_t row, int64_t first,
                   int64_t count, Out* out) {
  const bool is_common = activation == kSilu || activation == kQuickGelu;
  if (is_common && count % kLanes == 0 && (!up || up.dtype == x.dtype)) {
    return with_float_type(x.dtype, [&]<typename T>(T) {
      (activation == kSilu ? activate_directly<kSilu, T, Out>
                           : activate_directly<kQuickGelu, T, Out>)(x.row_as<T>(row) + first,
                                                                    up ? up.row_as<T>(row) + first : nullptr,
                                                                    count, out);
    });
  }
  alignas(64) float values[kChunk], factors[kChunk];
  widen(x.dtype, x.row(row) + first * size_of(x.dtype), count, values);
  if (up) widen(up.dtype, up.row(row) + first * size_of(up.dtype), count, factors);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec gate = activate(activation, load(values + i));
    store(values + i, up ? gate * factor(activation, load(factors + i)) : gate);
  }
  narrow(values, count, out);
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
      const Range items = team.share(x.rows() * chunks);
      for (int64_t item = items.begin; item < items.end; ++item) {
        const int64_t row = item / chunks, first = item % chunks * kChunk,
                      count = std::min(kChunk, width - first);
        with_float_type(out.dtype, [&]<typename T>(T) {
          activate_part(activation, x, up, row, first, count, out.row_as<T>(row) + first);
        });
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
      const int64_t count = columns.end - columns.begin;
      std::fill(values + count, values + round_up(count, kLanes), 0.f);
      output.write(row, columns, values, x.dtype, splits ? team : team.alone());
    }
  };
}

}  // namespace ascend
