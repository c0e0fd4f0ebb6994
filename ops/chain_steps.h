// The cheap instructions of a row program, and the loop that takes a few vectors through many of them.
#pragma once

#include <span>

#include "simd.h"

namespace ascend {

// clang-format off
enum Operation {
  kLoad, kConstant, kSum, kMax, kMean, kVariance, kDeviation, kWidth, kAdd, kSub, kMul, kDiv, kMaximum, kMinimum,
  kLess, kLessEqual, kEqual, kWhere, kMulAdd, kNeg, kAbs, kSqrt, kFloor, kExp, kLog, kSin, kCos, kTanh, kErf,
  kSigmoid, kExactGelu, kTanhGelu, kToBFloat16, kToHalf, kOperationCount
};
// clang-format on

// The steps that are no instruction: to a value's floats and back from them, and to a result of the chain.
constexpr int kStepKeep = kOperationCount + 1, kStepRecall = kStepKeep + 1, kStepWrite = kStepRecall + 1;

constexpr int arity(int operation) {
  if (operation == kVariance || operation == kDeviation || operation == kWhere || operation == kMulAdd)
    return 3;
  return operation >= kAdd && operation <= kEqual ? 2 : 1;
}

ASCEND_INLINE Vec rounded_to_half(Vec x) {
  Half narrowed[kLanes];
  store(narrowed, x);
  return load(narrowed);
}

// A load and a store of its own would take about as long as each of these.
// clang-format off
#define ASCEND_CHEAP_OPERATIONS(each) \
  each(kAdd, [](Vec x, Vec y) { return x + y; }) \
  each(kSub, [](Vec x, Vec y) { return x - y; }) \
  each(kMul, [](Vec x, Vec y) { return x * y; }) \
  each(kMaximum, [](Vec x, Vec y) { return (x >= y) | (x != x) ? x : y; }) \
  each(kMinimum, [](Vec x, Vec y) { return (x <= y) | (x != x) ? x : y; }) \
  each(kLess, [](Vec x, Vec y) { return x < y ? splat(1) : Vec{}; }) \
  each(kLessEqual, [](Vec x, Vec y) { return x <= y ? splat(1) : Vec{}; }) \
  each(kEqual, [](Vec x, Vec y) { return x == y ? splat(1) : Vec{}; }) \
  each(kNeg, [](Vec x) { return -x; }) \
  each(kAbs, [](Vec x) { return (Vec)((Bits)x & 0x7fffffff); }) \
  each(kToBFloat16, [](Vec x) { return (Vec)(nearest_bfloat16(x) & 0xffff0000); }) \
  each(kToHalf, [](Vec x) { return rounded_to_half(x); }) \
  each(kWhere, [](Vec condition, Vec x, Vec y) { return condition != 0 ? x : y; }) \
  each(kMulAdd, [](Vec x, Vec y, Vec z) { return x * y + z; })
// clang-format on

constexpr bool is_cheap(int operation) {
#define ASCEND_IS(name, ...) operation == name ||
  return ASCEND_CHEAP_OPERATIONS(ASCEND_IS) false;
#undef ASCEND_IS
}

// So many vectors of one value stay in registers, which pays for choosing each step anew.
constexpr int kHeldVectors = 8;

// It replaces the value in the registers, or stores it.
struct ChainStep {
  int operation;
  DType dtype;  // of `memory`
  int held;     // the operand that is in the registers
  char* memory;
  const float* operands[3];
  int64_t masks[3];  // 0 for an operand of width 1, and all ones for any other
};

// Each vector is a parameter of its own. GCC would keep an array of them in memory.
template <int... kAt>
struct Held {
  template <int>
  using Vector = Vec;

  template <typename F>
  static ASCEND_INLINE void apply(F f, const ChainStep& step, int64_t first, Vector<kAt>&... x) {
    const auto operand = [&](int which) { return step.operands[which] + (first & step.masks[which]); };
    if constexpr (std::is_invocable_v<F, Vec>) {
      ((x = f(x)), ...);
    } else if constexpr (std::is_invocable_v<F, Vec, Vec>) {
      const float* other = operand(!step.held);
      if (step.held == 0) return ((x = f(x, load(other + kAt * kLanes))), ..., void());
      ((x = f(load(other + kAt * kLanes), x)), ...);
    } else {
      const float *a = operand(step.held == 0), *b = operand(step.held == 2 ? 1 : 2);
      if (step.held == 0) return ((x = f(x, load(a + kAt * kLanes), load(b + kAt * kLanes))), ..., void());
      if (step.held == 1) return ((x = f(load(a + kAt * kLanes), x, load(b + kAt * kLanes))), ..., void());
      ((x = f(load(a + kAt * kLanes), load(b + kAt * kLanes), x)), ...);
    }
  }

  template <typename T>
  static ASCEND_INLINE void move(const ChainStep& step, int64_t first, Vector<kAt>&... x) {
    T* values = reinterpret_cast<T*>(step.memory) + first;
    if (step.operation == kLoad || step.operation == kStepRecall)
      return ((x = load(values + kAt * kLanes)), ..., void());
    (store(values + kAt * kLanes, x), ...);
  }

  static ASCEND_INLINE void run(std::span<const ChainStep> steps, int64_t first, Vector<kAt>... x) {
    for (const ChainStep& step : steps) {
      switch (step.operation) {
#define ASCEND_CASE(operation, ...)        \
  case operation:                          \
    apply(__VA_ARGS__, step, first, x...); \
    break;
        ASCEND_CHEAP_OPERATIONS(ASCEND_CASE)
#undef ASCEND_CASE
        default:
          step.dtype == DType::kFloat  ? move<float>(step, first, x...)
          : step.dtype == DType::kHalf ? move<Half>(step, first, x...)
                                       : move<BFloat16>(step, first, x...);
      }
    }
  }

  static ASCEND_INLINE void run_blocks(std::span<const ChainStep> steps, int64_t& first, int64_t count) {
    for (constexpr int64_t kSize = sizeof...(kAt) * kLanes; first + kSize <= count; first += kSize)
      run(steps, first, Vector<kAt>{}...);
  }
};

// Over whole vectors.
inline void run_steps(std::span<const ChainStep> steps, int64_t count) {
  int64_t first = 0;
  static_assert(kHeldVectors == 8);
  Held<0, 1, 2, 3, 4, 5, 6, 7>::run_blocks(steps, first, count);
  Held<0>::run_blocks(steps, first, count);
}

}  // namespace ascend
