// The activations, for every kernel that applies one.
#pragma once

#include "simd.h"

namespace ascend {

// In the order of ACTIVATION_CODES in ascend_compile/targets/cpu/lowerings/activation.py.
enum Activation { kSilu, kGelu, kGeluTanh, kQuickGelu, kClampedSwiglu, kRelu, kActivationCount };
constexpr float kClamp = 7;

ASCEND_INLINE Vec times_sigmoid(Vec x, Vec logit) { return x / (1.f + exp(-logit)); }

// x times the normal distribution function, whose tail is formula 7.1.26 of Abramowitz and Stegun.
ASCEND_INLINE Vec gelu(Vec x) {
  const Vec z = (x < 0 ? -x : x) * 0.70710678f, t = 1.f / (1.f + 0.3275911f * z);
  Vec series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = series * t + term;
  // A smaller tail is 0 in eager too. As a subnormal it would slow the matmul that follows many times over.
  const Vec tail = z > 6.f ? Vec{} : 0.5f * series * t * exp(-z * z);
  return x * (x < 0 ? tail : 1.f - tail);
}

ASCEND_INLINE Vec activate(int activation, Vec x) {
  if (activation == kSilu) return times_sigmoid(x, x);
  if (activation == kRelu) return x < 0 ? Vec{} : x;
  if (activation == kClampedSwiglu) x = x > kClamp ? splat(kClamp) : x;
  if (activation >= kQuickGelu) return times_sigmoid(x, 1.702f * x);
  if (activation == kGeluTanh) return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
  return gelu(x);
}

}  // namespace ascend
