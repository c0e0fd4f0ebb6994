// Interprets a row program, which ascend_compile/ops/row_program.py describes. So a new chain needs
// no compiler. Cheap instructions that follow each other share a pass over the row, and any other has its
// own.
#include <array>
#include <cmath>
#include <numeric>

#include "activation.h"
#include "chain_plan.h"
#include "norm.h"

#if defined(__AVX__)
// libtorch has SLEEF, by which ATen computes these too.
extern "C" __m256 Sleef_expf8_u10(__m256), Sleef_logf8_u10(__m256), Sleef_sinf8_u10(__m256),
    Sleef_cosf8_u10(__m256), Sleef_tanhf8_u10(__m256), Sleef_erff8_u10(__m256);
#define ASCEND_LIBM(name)                \
  for (int64_t i = 0; i < count; i += 8) \
  _mm256_storeu_ps(out + i, Sleef_##name##f8_u10(_mm256_loadu_ps(a + i)))
#else
#define ASCEND_LIBM(name) \
  for (int64_t i = 0; i < count; ++i) out[i] = std::name(a[i])
#endif

namespace ascend {
namespace {

template <typename T>
void gather(const char* source, int64_t stride, int64_t count, float* out) {
  if (stride == sizeof(T)) {
    std::copy_n(reinterpret_cast<const T*>(source), count, out);
  } else {
    for (int64_t i = 0; i < count; ++i) out[i] = read_as<T>(source + i * stride);
  }
  std::fill(out + count, out + round_up(count, kLanes), 0.f);
}

// Gives where the floats are: in `out`, or in the tensor itself.
const float* read(const Tensor& x, const char* source, int64_t count, float* out) {
  const int64_t stride = x.strides.back();
  if (x.dtype == DType::kFloat && stride == 4 && count % kLanes == 0)
    return reinterpret_cast<const float*>(source);
  if (x.dtype <= DType::kHalf && stride == size_of(x.dtype)) {
    widen(x.dtype, source, count, out);
  } else if (x.dtype <= DType::kHalf) {
    with_float_type(x.dtype, [&](auto type) { gather<decltype(type)>(source, stride, count, out); });
  } else if (x.dtype == DType::kInt64 || x.dtype == DType::kInt32) {
    (x.dtype == DType::kInt64 ? gather<int64_t> : gather<int32_t>)(source, stride, count, out);
  } else {
    (x.dtype == DType::kInt8 ? gather<int8_t> : gather<uint8_t>)(source, stride, count, out);
    // Bytes that are viewed as bools may hold any value.
    for (int64_t i = 0; x.dtype == DType::kBool && i < count; i += kLanes)
      store(out + i, load(out + i) != 0 ? splat(1) : Vec{});
  }
  return out;
}

void write(const float* values, bool is_single, int64_t count, const Tensor& out, char* target) {
  const int64_t stride = out.strides.back(), step = !is_single;
  if (out.dtype == DType::kBool) {
    for (int64_t i = 0; i < count; ++i) target[i * stride] = values[i * step] != 0;
  } else if (stride == size_of(out.dtype) && !is_single) {
    narrow(values, count, out.dtype, target);
  } else {
    with_float_type(out.dtype, [&](auto type) {
      for (int64_t i = 0; i < count; ++i)
        *reinterpret_cast<decltype(type)*>(target + i * stride) = values[i * step];
    });
  }
}

float mean_of(const float* row, int64_t count) {
  const float mean = sum_of(row, count) / count;
  const bool may_be_flat = std::abs(mean - row[0]) <= std::abs(row[0]) * 0x1p-14f;
  return may_be_flat || !std::isfinite(mean) ? mean_in_double(row, count) : mean;
}

double squared_distances(const float* row, int64_t count, float mean) {
  const double total = sum_of(row, count, [=](auto value) { return (value - mean) * (value - mean); });
  if (are_accurate(mean, total / count)) return total;
  return squared_distances_in_double(row, count, mean_in_double(row, count));
}

float reduce(int operation, const float* row, int64_t count, float mean, float divisor) {
  switch (operation) {
    case kSum:
      return sum_of(row, count);
    case kMax:
      return largest_or_nan(row, count);
    case kMean:
      return mean_of(row, count);
    case kVariance:
      return squared_distances(row, count, mean) / divisor;
    case kDeviation:
      return std::sqrt(squared_distances(row, count, mean) / divisor);
    default:
      return count;
  }
}

// `masks` are 0 for the operands of width 1, and all ones for the others.
ASCEND_INLINE void compute(int operation, const std::array<const float*, 3>& in,
                           const std::array<int64_t, 3>& masks, int64_t count, float* __restrict out) {
  const float *a = in[0], *b = in[1], *c = in[2];
  // The stores could alias whatever a lambda takes by reference, which would then be read again each time.
  const auto unary = [=](auto function) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; i += kLanes) store(out + i, function(load(a + i)));
  };
  const auto binary = [=](auto function) {
    if (const Vec single = load(b); !masks[1]) return unary([=](Vec x) { return function(x, single); });
    const int64_t mask = masks[0];
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; i += kLanes) store(out + i, function(load(a + (i & mask)), load(b + i)));
  };
  const auto ternary = [=](auto function) {
    if (masks[0] & masks[1] & masks[2]) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; i += kLanes)
        store(out + i, function(load(a + i), load(b + i), load(c + i)));
      return;
    }
    for (int64_t i = 0; i < count; i += kLanes)
      store(out + i, function(load(a + (i & masks[0])), load(b + (i & masks[1])), load(c + (i & masks[2]))));
  };
  const auto apply = [=]<typename F>(F function) {
    if constexpr (std::is_invocable_v<F, Vec>) return unary(function);
    if constexpr (std::is_invocable_v<F, Vec, Vec>) return binary(function);
    if constexpr (std::is_invocable_v<F, Vec, Vec, Vec>) return ternary(function);
  };
  switch (operation) {
#define ASCEND_CASE(name, ...) \
  case name:                   \
    return apply(__VA_ARGS__);
    ASCEND_CHEAP_OPERATIONS(ASCEND_CASE)
#undef ASCEND_CASE
    case kDiv:
      return binary([](Vec x, Vec y) { return x / y; });
    case kSigmoid:
      return unary([](Vec x) { return times_sigmoid(splat(1), x); });
    case kExactGelu:
      return unary([](Vec x) { return activate(kGelu, x); });
    case kTanhGelu:
      return unary([](Vec x) { return activate(kGeluTanh, x); });
    case kSqrt:
      std::transform(a, a + count, out, [](float x) { return std::sqrt(x); });
      return;
    case kFloor:
      std::transform(a, a + count, out, [](float x) { return std::floor(x); });
      return;
    case kExp:
      ASCEND_LIBM(exp);
      return;
    case kLog:
      ASCEND_LIBM(log);
      return;
    case kSin:
      ASCEND_LIBM(sin);
      return;
    case kCos:
      ASCEND_LIBM(cos);
      return;
    case kTanh:
      ASCEND_LIBM(tanh);
      return;
    case kErf:
      ASCEND_LIBM(erf);
      return;
  }
}

class Chain : ChainPlan {
 public:
  explicit Chain(const Arguments& arguments) : ChainPlan(arguments) {}

  void run(Team& team) const {
    static thread_local Scratch scratch;
    const int64_t tile = tile_width(), tiles = ceil_div(widest_, tile);
    const Range items = team.share(outputs_[0].rows() * tiles, row_grain(tile));
    if (items.begin == items.end) return;
    float* memory = scratch.get<float>(floats_);
    static thread_local std::vector<Value> values;
    values.assign(code_.size(), {});
    Value* const current = values.data();
    for (int64_t item = items.begin; item < items.end; ++item) {
      const int64_t row = item / tiles, first = item % tiles * tile;
      if (item == items.begin) {
        for (const int index : fixed_) update(index, row, first, tile, current, memory + slots_[index]);
        for (const int index : fixed_) current[index].is_new = false;
      }
      const int64_t count = std::min(tile, widest_ - first);
      const bool in_registers = count % kLanes == 0 && count >= kHeldVectors * kLanes;
      const auto one_by_one = [&](const std::vector<int>& indices) {
        for (const int index : indices) update(index, row, first, tile, current, memory + slots_[index]);
      };
      if (in_registers) {
        for (const Pass& pass : passes_)
          pass.steps.empty() ? one_by_one(pass.members)
                             : run_in_registers(pass, row, first, count, current, memory);
      } else {
        one_by_one(moving_);
      }
      for (size_t index = 0; index < outputs_.size(); ++index) {
        const Tensor& out = outputs_[index];
        if (first >= out.width() || (in_registers && is_written_by_a_step_[index])) continue;
        write(current[stored_[index]].floats, code_[stored_[index]].width == 1,
              std::min(tile, out.width() - first), out, out.row(row) + first * out.strides.back());
      }
    }
  }

 private:
  // One that no input of has moved since the row before, as a weight, is not computed again.
  struct Value {
    const float* floats = nullptr;
    const char* source = nullptr;
    int64_t count = 0;
    bool is_new = false;
  };

  void run_in_registers(const Pass& pass, int64_t row, int64_t first, int64_t count, Value* values,
                        float* memory) const {
    const auto place = [&](const Tensor& tensor) { return tensor.row(row) + first * tensor.strides.back(); };
    for (const int index : pass.members) {
      values[index] = {memory + slots_[index], nullptr, count, true};
      if (is_read_in_place(index))
        values[index].floats = reinterpret_cast<const float*>(place(input_of(index)));
    }
    for (const int index : pass.numbers) {
      float* copies = memory + slots_[index];
      for (int at = 1; at < kHeldVectors; ++at) store(copies + at * kLanes, load(copies));
    }
    ChainStep steps[kMostSteps], *step = steps;
    for (const auto& [planned, index] : pass.steps) {
      *step = planned;
      if (step->operation == kStepWrite) {
        step->memory = place(outputs_[index]);
      } else if (step->operation == kLoad) {
        step->memory = place(input_of(index));
      } else if (step->operation > kOperationCount) {
        step->memory = reinterpret_cast<char*>(const_cast<float*>(values[index].floats));
      } else {
        for (int at = 0; at < 3; ++at) step->operands[at] = values[code_[index].operands[at]].floats;
      }
      ++step;
    }
    run_steps({steps, step}, count);
  }

  void update(size_t index, int64_t row, int64_t first, int64_t tile, Value* values, float* out) const {
    const auto& [operation, operands, literal, width] = code_[index];
    Value& value = values[index];
    const int64_t count = width == 1 ? 1 : std::min(tile, width - first);
    value.is_new = std::exchange(value.count, count) != count || varies_[index];
    if (count <= 0) {
      value.floats = out;
      return;
    }
    if (operation == kLoad) {
      const Tensor& x = inputs_[static_cast<int>(literal)];
      const char* source = x.row(row) + (width == 1 ? 0 : first * x.strides.back());
      value.is_new |= std::exchange(value.source, source) != source;
      if (value.is_new) value.floats = read(x, source, count, out);
    } else if (operation == kConstant) {
      out[0] = literal, value.floats = out;
    } else {
      const Value &a = values[operands[0]], &b = values[operands[1]], &c = values[operands[2]];
      if (!(value.is_new |= a.is_new | b.is_new | c.is_new)) return;
      value.floats = out;
      const auto mask = [&](int which) { return -int64_t{code_[operands[which]].width != 1}; };
      if (operation <= kWidth) {
        out[0] = reduce(operation, a.floats, a.count, b.floats[0], c.floats[0]);
      } else {
        compute(operation, {a.floats, b.floats, c.floats}, {mask(0), mask(1), mask(2)}, count, out);
      }
    }
    if (width == 1 && value.is_new) store(out, splat(out[0]));
  }
};

}  // namespace

ASCEND_KERNEL(elementwise) {
  return [chain = Chain(arguments)](Team& team) { chain.run(team); };
}

}  // namespace ascend
