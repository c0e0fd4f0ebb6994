// The matmul of some rows with a weight, for every kernel that needs one.
#pragma once

#include "kernel.h"

namespace ascend {

struct Linear {
  Tensor out, x, weight, bias;
  Tensor x_scales, weight_scales;  // of int8 operands: one for each row of x, and of the weight
  int activation = -1;
  Tensor base;  // where it is given, the result is base + scale * the product
  float scale = 1;

  void check() const;
};

// Computes `count` rows of out: those that `chosen` lists, or the first ones. Threads do not wait for each
// other.
void multiply(const Linear& linear, int64_t count, const int64_t* chosen, Team& team);

}  // namespace ascend
