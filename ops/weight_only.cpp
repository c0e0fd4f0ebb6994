#include "weight_only.h"

namespace ascend {
namespace {

template <typename T>
void read_as_floats(const Tensor& table, Range outputs, Range groups, float* target) {
  const int64_t count = groups.end - groups.begin, total = (outputs.end - outputs.begin) * count;
  const int64_t by_output = table.strides[0], by_group = table.strides[1];
  const char* first = table.at(outputs.begin, groups.begin);
  if (by_output == count * int64_t(sizeof(T)) && (count == 1 || by_group == sizeof(T))) {
    // The next block follows this one, and the hardware does not foresee so short a stream.
    for (int64_t at = 0; at < total * int64_t(sizeof(T)); at += 64) prefetch(first + total * sizeof(T) + at);
    if constexpr (std::is_integral_v<T>) {
      std::copy_n(reinterpret_cast<const T*>(first), total, target);
    } else {
      widen(table.dtype, first, total, target);
    }
    return;
  }
  for (int64_t group = 0; group < count; ++group, first += by_group) {
    for (int64_t output = 0; output < outputs.end - outputs.begin; ++output)
      target[output * count + group] = *reinterpret_cast<const T*>(first + output * by_output);
  }
}

void read_table(const Tensor& table, Range outputs, Range groups, float* target) {
  if (table.dtype == DType::kInt8) return read_as_floats<int8_t>(table, outputs, groups, target);
  if (table.dtype == DType::kUInt8) return read_as_floats<uint8_t>(table, outputs, groups, target);
  if (table.dtype == DType::kInt32) return read_as_floats<int32_t>(table, outputs, groups, target);
  if (table.dtype == DType::kInt64) return read_as_floats<int64_t>(table, outputs, groups, target);
  with_float_type(table.dtype, [&]<typename T>(T) { read_as_floats<T>(table, outputs, groups, target); });
}

void check(const WeightOnly& linear) {
  const auto& [out, x, words, bias, scales, zero_points, offsets, bits, is_signed, zero_point, run,
               high_first, aten_block, scales_last] = linear;
  require_float_rows(out, x);
  const bool are_bytes = words.dtype == DType::kInt8 || words.dtype == DType::kUInt8;
  require(
      words.rank() == 2 && (bits == 4 ? are_bytes || words.dtype == DType::kInt32 : bits == 8 && are_bytes),
      "weight_only_linear: the weight is no matrix of codes");
  require(out.rows() == x.rows() && out.width() == words.rows() && x.width() > 0 &&
              x.width() == words.width() * (aten_block ? 2 : linear.fields()),
          "weight_only_linear: the weight does not fit the input");
  require(run > 0 && words.width() % run == 0, "weight_only_linear: wrong run");
  require(scales.rank() == 2 && scales.dtype <= DType::kHalf && scales.rows() == out.width() &&
              scales.width() > 0 && x.width() % scales.width() == 0,
          "weight_only_linear: expected a scale for each output and group");
  for (const Tensor* each : {&zero_points, &offsets}) {
    require(!*each || (each->sizes == scales.sizes && each->dtype != DType::kBool),
            "weight_only_linear: the zero points and offsets must be like the scales");
  }
  require(!scales_last || (scales.width() == 1 && !offsets),
          "weight_only_linear: only a plain scale can come last");
  require(!bias || (bias.holds_float_rows() && bias.sizes == std::vector{out.width()}),
          "weight_only_linear: wrong bias");
}

}  // namespace

bool WeightOnly::read_groups(Range outputs, Range of_groups, const GroupTables& tables) const {
  static thread_local Scratch scratch;
  read_table(scales, outputs, of_groups, tables.factors);
  if (scales_last) std::fill_n(tables.factors, outputs.end - outputs.begin, 1.f);
  if (!tables.addends) return false;
  const int64_t count = (outputs.end - outputs.begin) * (of_groups.end - of_groups.begin);
  float *given_zeros = scratch.get<float>(2 * (count + kLanes)),
        *given_offsets = given_zeros + count + kLanes;
  if (zero_points) read_table(zero_points, outputs, of_groups, given_zeros);
  if (offsets) read_table(offsets, outputs, of_groups, given_offsets);
  const Vec origins = splat(origin()), highest = splat((1 << bits) - 1);
  Vec any_addend{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec factor = load(tables.factors + i), zero = zero_points ? load(given_zeros + i) : Vec{};
    const Vec offset = offsets ? load(given_offsets + i) : Vec{};
    Vec root = offsets ? origins + zero - offset / factor : origins + zero;
    root = root > 0 ? root : Vec{};
    const Ints centre = __builtin_convertvector((root < highest ? root : highest) + 0.5f, Ints);
    store(tables.centres + i, (Vec)centre);
    const Vec addend = (__builtin_convertvector(centre, Vec) - origins - zero) * factor + offset;
    store(tables.addends + i, addend);
    any_addend = addend != 0 ? splat(1) : any_addend;
  }
  return sum(any_addend) != 0;
}

void WeightOnly::finish(int64_t row, Range outputs, float* sums) const {
  static thread_local Scratch scratch;
  const int64_t count = outputs.end - outputs.begin;
  for (int64_t i = 0; scales_last && i < count; ++i)
    sums[i] *= read_float(scales.dtype, scales.at(outputs.begin + i));
  if (bias) {
    float* biases = scratch.get<float>(count + kLanes);
    widen(bias.dtype, bias.at(outputs.begin), count, biases);
    for (int64_t i = 0; i < count; ++i) sums[i] += biases[i];
  }
  narrow(sums, count, out.dtype, out.row(row) + outputs.begin * size_of(out.dtype));
}

ASCEND_KERNEL(weight_only_linear) {
  const WeightOnly linear{arguments.tensor("out"),
                          arguments.tensor("x"),
                          arguments.tensor("weight"),
                          arguments.optional_tensor("bias"),
                          arguments.tensor("scales"),
                          arguments.optional_tensor("zero_points"),
                          arguments.optional_tensor("offsets"),
                          int(arguments.scalar("bits")),
                          bool(arguments.scalar("signed")),
                          float(arguments.scalar("zero_point")),
                          int64_t(arguments.scalar("run")),
                          bool(arguments.scalar("high_first")),
                          int64_t(arguments.scalar("aten_block")),
                          bool(arguments.scalar("scales_last"))};
  check(linear);
  if (linear.out.width() == 0) return [](Team&) {};
  const bool by_rows = linear.words.holds_rows() && !linear.aten_block;
  return by_rows ? multiply_rows_of_codes(linear) : multiply_columns_of_codes(linear);
}

}  // namespace ascend
