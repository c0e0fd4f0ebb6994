// The matmul of floats with a weight of 4- or 8-bit codes, which is never expanded as a whole.
#pragma once

#include <vector>

#include "simd.h"

namespace ascend {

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

  // Kernels take the centre from the codes exactly. What else the zero points and offsets do is in the
  // addends.
  bool is_centred() const {
    return !zero_points && origin() >= 0 && origin() < 256 && origin() == int(origin());
  }
  int centre() const { return is_centred() ? origin() : 1 << (bits - 1); }
  bool has_addends() const { return !is_centred() || offsets; }
  // Whether x may be multiplied as 16-bit integers, whose rounding is far below the result's.
  bool is_narrow() const { return x.dtype != DType::kFloat && out.dtype != DType::kFloat; }

  int64_t channel_of(int64_t word, int field) const {
    return word / run * run * fields() + (high_first ? fields() - 1 - field : field) * run + word % run;
  }

  // Writes the scale of each output and group, in that order, and what is added to
  // (unsigned code - centre) * scale. Both need room for a vector more. `addends` may be null.
  void read_groups(Range outputs, Range of_groups, float* factors, float* addends) const;
  void finish(int64_t row, Range outputs, float* sums) const;
};

// For words that are contiguous along the channels, and along the outputs.
Task multiply_rows_of_codes(const WeightOnly& linear);
Task multiply_columns_of_codes(const WeightOnly& linear);
// In place of the former, for several rows of x.
bool suits_panels_of_codes(const WeightOnly& linear);
Task multiply_panels_of_codes(const WeightOnly& linear);

}  // namespace ascend
