// Symmetric quantisation to int8.
#include "quantize.h"

namespace ascend {
namespace {

float largest_magnitude(const float* values, int64_t width) {
  // As integers, magnitudes keep their order and NaN is the largest.
  Ints largest{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Ints magnitudes = (Ints)load(values + i) & 0x7fffffff;
    largest = magnitudes > largest ? magnitudes : largest;
  }
  int32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits = std::max<int32_t>(bits, largest[lane]);
  return read_as<float>(&bits);
}

float largest_in_team(float own, Team& team) {
  if (team.size == 1) return own;
  float* all = team.shared_floats(team.size * kLanes);
  store(all + team.rank * kLanes, splat(own));
  team.barrier();
  return largest_magnitude(all, team.size * kLanes);
}

}  // namespace

RowOutput RowOutput::of(const Arguments& arguments, const Tensor& like) {
  RowOutput output{arguments.tensor("out")};
  require(output.out.holds_rows() && output.out.sizes == like.sizes, "wrong output shape");
  if (!output.quantizes()) return require_float_rows(output.out), output;
  output.row_scales = arguments.optional_tensor("row_scales");
  output.given_scale = arguments.optional_tensor("scale");
  output.quant_min = arguments.scalar("quant_min");
  output.min_scale = arguments.scalar("min_scale");
  const Tensor& scales = output.given_scale ? output.given_scale : output.row_scales;
  require(scales.holds_float_rows() && scales.width() == 1 &&
              scales.rows() == (output.given_scale ? 1 : like.rows()),
          "quantize: expected one scale, or room for one a row");
  return output;
}

void RowOutput::write(int64_t row, Range columns, float* values, DType dtype, Team team) const {
  const int64_t width = columns.end - columns.begin;
  char* const first = out.row(row) + columns.begin * size_of(out.dtype);
  if (!quantizes()) return narrow(values, width, out.dtype, first);
  std::fill(values + width, values + round_up(width, kLanes), 0.f);
  with_float_type(dtype, [&](auto type) {
    decltype(type) rounded[kLanes];
    for (int64_t i = 0; i < width; i += kLanes)
      store(rounded, load(values + i)), store(values + i, load(rounded));
  });
  const float scale =
      given_scale ? read_float(given_scale.dtype, given_scale.data)
                  : std::max(largest_in_team(largest_magnitude(values, width), team) / 127, min_scale);
  if (!given_scale && team.rank == 0) narrow(&scale, 1, row_scales.dtype, row_scales.row(row));
  constexpr float kRounder = 0x1.8p23f;
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec steps = load(values + i) / scale;
    steps = steps > 127.f ? splat(127) : steps < quant_min ? splat(quant_min) : steps;
    // The sum's quant_min byte is the nearest integer.
    store(values + i, (steps == steps ? steps : Vec{}) + kRounder);
  }
  int8_t* __restrict target = reinterpret_cast<int8_t*>(first);
  for (int64_t i = 0; i < width; ++i) target[i] = static_cast<int8_t>(read_as<uint32_t>(values + i));
}

ASCEND_KERNEL(quantize) {
  const Tensor& x = arguments.tensor("x");
  require_float_rows(x);
  const RowOutput output = RowOutput::of(arguments, x);
  return [=](Team& team) {
    static thread_local Scratch scratch;
    float* values = scratch.get<float>(round_up(x.width(), kLanes));
    const Range rows = team.share(x.rows(), row_grain(x.width()));
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      widen(x.dtype, x.row(row), x.width(), values);
      output.write(row, {0, x.width()}, values, DType::kFloat, team.alone());
    }
  };
}

}  // namespace ascend
