// The matmul of floats with a weight of 4- or 8-bit codes, which is never expanded as a whole.
#pragma once

#include <vector>

#include "simd.h"

namespace ascend {

// The centres are integers, whose bits the floats only carry. They and the addends are both null or neither.
struct GroupTables {
  float *factors, *centres, *addends;

  // Three tables of `size` floats each.
  static GroupTables at(float* memory, int64_t size, bool has_addends) {
    return {memory, has_addends ? memory + size : nullptr, has_addends ? memory + 2 * size : nullptr};
  }
  GroupTables from(int64_t index) const {
    return {factors + index, centres ? centres + index : nullptr, addends ? addends + index : nullptr};
  }
};

// out = x @ weight.T + bias, where weight = (codes - zero_point - zero_points) * scales + offsets.
struct WeightOnly {
  Tensor out, x, words, bias;
  Tensor scales, zero_points, offsets;  // [outputs, groups]
  int bits;
  bool is_signed;
  float zero_point;
  // A word's fields belong to channels that are `run` apart. The first is the lowest, unless `high_first`.
  int64_t run;
  bool high_first;
  // In ATen's layout, a byte holds two outputs that are half a block apart. 0 for any other layout.
  int64_t aten_block;
  // Whether the one scale of each output multiplies the sum, and not each code.
  bool scales_last;

  int64_t depth() const { return x.width(); }
  int64_t groups() const { return scales.width(); }
  int64_t group_size() const { return depth() / groups(); }
  int fields() const { return aten_block ? 1 : 8 * size_of(words.dtype) / bits; }
  // Flipping these makes signed codes unsigned, and `origin` is the unsigned code that then stands for 0.
  uint32_t sign_bits() const { return !is_signed ? 0 : bits == 4 ? 0x88888888 : 0x80808080; }
  float origin() const { return zero_point + (is_signed ? 1 << (bits - 1) : 0); }

  // A kernel's weight is (unsigned code - centre) * factor + addend. The centre is the code whose weight is
  // nearest to 0, and is taken off exactly, so that a large activation with no weight adds nothing.
  // Without addends, all groups have one centre, which is the origin.
  bool has_addends() const {
    return zero_points || offsets || !(origin() >= 0 && origin() < 256 && origin() == int(origin()));
  }
  // Whether x may be multiplied as 16-bit integers, in the rows where their rounding is far below the
  // result's.
  bool is_narrow() const { return x.dtype != DType::kFloat && out.dtype != DType::kFloat; }

  int64_t channel_of(int64_t word, int field) const {
    return word / run * run * fields() + (high_first ? fields() - 1 - field : field) * run + word % run;
  }

  // Writes a value for each output and group, in that order. Each table needs room for a vector more.
  // Says whether an addend may be other than 0, which none is for whole zero points.
  bool read_groups(Range outputs, Range of_groups, const GroupTables& tables) const;
  void finish(int64_t row, Range outputs, float* sums) const;
};

// For words that are contiguous along the channels, and along the outputs.
Task multiply_rows_of_codes(const WeightOnly& linear);
Task multiply_columns_of_codes(const WeightOnly& linear);
// The former's product in integers, for several rows of x.
bool suits_panels_of_codes(const WeightOnly& linear);
Task multiply_panels_of_codes(const WeightOnly& linear);

}  // namespace ascend
