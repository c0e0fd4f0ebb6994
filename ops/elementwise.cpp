// Interprets a row program, which ascend_compile/ops/row_program.py describes. Each instruction makes one
// vectorised pass over part of a row, in the core's own cache, so a new chain needs no compiler.
#include <array>
#include <cmath>
#include <numeric>

#include "activation.h"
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

// clang-format off
enum Operation {
  kLoad, kConstant, kSum, kMax, kMean, kVariance, kDeviation, kWidth, kAdd, kSub, kMul, kDiv, kMaximum, kMinimum,
  kLess, kLessEqual, kEqual, kWhere, kMulAdd, kNeg, kAbs, kSqrt, kFloor, kExp, kLog, kSin, kCos, kTanh, kErf,
  kSigmoid, kExactGelu, kTanhGelu, kToBFloat16, kToHalf, kOperationCount
};
// clang-format on

constexpr int64_t kTile = 1024;

struct Instruction {
  int operation;
  std::array<int, 3> operands;  // the last is repeated if there are fewer
  float literal;
  int64_t width = 1;  // a value of width 1 is held as a whole vector of copies
};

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

ASCEND_INLINE Vec rounded_to_half(Vec x) {
  Half narrowed[kLanes];
  store(narrowed, x);
  return load(narrowed);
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
  const Vec one = splat(1), zero{};
  switch (operation) {
    case kAdd:
      return binary([](Vec x, Vec y) { return x + y; });
    case kSub:
      return binary([](Vec x, Vec y) { return x - y; });
    case kMul:
      return binary([](Vec x, Vec y) { return x * y; });
    case kDiv:
      return binary([](Vec x, Vec y) { return x / y; });
    case kMaximum:
      return binary([](Vec x, Vec y) { return (x >= y) | (x != x) ? x : y; });
    case kMinimum:
      return binary([](Vec x, Vec y) { return (x <= y) | (x != x) ? x : y; });
    case kLess:
      return binary([&](Vec x, Vec y) { return x < y ? one : zero; });
    case kLessEqual:
      return binary([&](Vec x, Vec y) { return x <= y ? one : zero; });
    case kEqual:
      return binary([&](Vec x, Vec y) { return x == y ? one : zero; });
    case kNeg:
      return unary([](Vec x) { return -x; });
    case kAbs:
      return unary([](Vec x) { return (Vec)((Bits)x & 0x7fffffff); });
    case kSigmoid:
      return unary([&](Vec x) { return times_sigmoid(one, x); });
    case kExactGelu:
      return unary([](Vec x) { return activate(kGelu, x); });
    case kTanhGelu:
      return unary([](Vec x) { return activate(kGeluTanh, x); });
    case kToBFloat16:
      return unary([](Vec x) { return (Vec)(nearest_bfloat16(x) & 0xffff0000); });
    case kToHalf:
      return unary([](Vec x) { return rounded_to_half(x); });
    case kWhere:
      return ternary([](Vec condition, Vec x, Vec y) { return condition != 0 ? x : y; });
    case kMulAdd:
      return ternary([](Vec x, Vec y, Vec z) { return x * y + z; });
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

class Chain {
 public:
  explicit Chain(const Arguments& arguments) {
    for (const auto& [prefix, tensors] : {std::pair{"in_", &inputs_}, {"out_", &outputs_}}) {
      while (const Tensor& next = arguments.optional_tensor(prefix + std::to_string(tensors->size())))
        tensors->push_back(next);
    }
    require(!outputs_.empty() && outputs_[0].rank() > 0, "elementwise: expected a result with dimensions");
    decode(arguments.tensor("code"));
    align_with_results();
    merge_dimensions();
    find_widths();
    find_fixed_values();
    assign_slots();
  }

  void run(Team& team) const {
    static thread_local Scratch scratch;
    const int64_t tile = tile_width(), tiles = ceil_div(widest_, tile);
    const Range items = team.share(outputs_[0].rows() * tiles, row_grain(tile));
    if (items.begin == items.end) return;
    float* memory = scratch.get<float>(floats_);
    static thread_local std::vector<Value> values;
    values.assign(code_.size(), {});
    for (int64_t item = items.begin; item < items.end; ++item) {
      const int64_t row = item / tiles, first = item % tiles * tile;
      if (item == items.begin) {
        for (const int index : fixed_) update(index, row, first, tile, values.data(), memory + slots_[index]);
        for (const int index : fixed_) values[index].is_new = false;
      }
      for (const int index : moving_) update(index, row, first, tile, values.data(), memory + slots_[index]);
      for (size_t index = 0; index < outputs_.size(); ++index) {
        const Tensor& out = outputs_[index];
        if (first >= out.width()) continue;
        write(values[stored_[index]].floats, code_[stored_[index]].width == 1,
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

  int64_t tile_width() const { return has_reductions_ ? widest_ : std::min(widest_, kTile); }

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

  // A row for each instruction: its operation, three operands and a literal. Then one for each result.
  void decode(const Tensor& code) {
    require(code.dtype == DType::kFloat && code.rank() == 2 && code.width() == 5 && code.holds_rows() &&
                code.sizes[0] > std::ssize(outputs_),
            "elementwise: wrong code");
    for (int64_t row = 0; row < code.sizes[0]; ++row) {
      const auto words = read_as<std::array<float, 5>>(code.at(row));
      const Instruction each{int(words[0]), {int(words[1]), int(words[2]), int(words[3])}, words[4]};
      const bool is_store = row >= code.sizes[0] - std::ssize(outputs_);
      require_index(each.operation, 0, kOperationCount, "operation");
      for (int operand : each.operands) {
        if (is_store || each.operation > kConstant) require_index(operand, 0, code_.size(), "operand");
      }
      if (!is_store && each.operation == kLoad) require_index(each.literal, 0, inputs_.size(), "input");
      is_store ? stored_.push_back(each.operands[0]) : code_.push_back(each);
      has_reductions_ |= each.operation >= kSum && each.operation <= kWidth;
    }
  }

  // Gives every input the results' leading sizes, with a stride of 0 where it broadcasts.
  void align_with_results() {
    const std::vector<int64_t> shape = outputs_[0].sizes;
    for (const Tensor& out : outputs_) {
      require(out.rank() == std::ssize(shape) &&
                  std::equal(shape.begin(), shape.end() - 1, out.sizes.begin()) &&
                  (out.dtype <= DType::kHalf || out.dtype == DType::kBool),
              "elementwise: wrong results");
    }
    for (Tensor& x : inputs_) {
      require(x.rank() > 0 && x.rank() <= std::ssize(shape), "elementwise: an input has the wrong rank");
      x.strides.insert(x.strides.begin(), shape.size() - x.rank(), 0);
      x.sizes.insert(x.sizes.begin(), shape.size() - x.rank(), 1);
      for (int dim = 0; dim < x.rank(); ++dim) {
        if (x.sizes[dim] == 1) x.strides[dim] = 0;
        if (dim + 1 == x.rank()) break;
        require(x.sizes[dim] == 1 || x.sizes[dim] == shape[dim], "elementwise: an input does not broadcast");
        x.sizes[dim] = shape[dim];
      }
    }
  }

  // Makes rows few and long. Where no row is reduced, they may lie along any dimension.
  void merge_dimensions() {
    std::vector<Tensor*> all;
    for (auto* tensors : {&inputs_, &outputs_}) {
      for (Tensor& each : *tensors) all.push_back(&each);
    }
    const Tensor first = outputs_[0];
    const bool is_flat = !has_reductions_ && std::all_of(all.begin(), all.end(), [&](const Tensor* each) {
      return each->width() == first.width() ||
             (each->width() == 1 && each->strides.back() == 0 && is_input(each));
    });
    std::vector<int> order;
    for (int dim = 0; dim < first.rank() - !is_flat; ++dim) {
      if (first.sizes[dim] != 1) order.push_back(dim);
    }
    std::stable_sort(order.begin(), order.end(),
                     [&](int a, int b) { return first.strides[a] > first.strides[b]; });
    if (is_flat && order.empty()) order.push_back(0);
    std::vector<bool> joins_outer(order.size());
    for (size_t at = 1; at < order.size(); ++at) {
      joins_outer[at] = std::all_of(all.begin(), all.end(), [&](const Tensor* each) {
        return each->strides[order[at - 1]] == each->strides[order[at]] * first.sizes[order[at]];
      });
    }
    for (Tensor* each : all) {
      const Tensor old = *each;
      each->sizes.clear(), each->strides.clear();
      for (size_t at = 0; at < order.size(); ++at) {
        if (!joins_outer[at]) each->sizes.push_back(1), each->strides.push_back(0);
        each->sizes.back() *= first.sizes[order[at]], each->strides.back() = old.strides[order[at]];
      }
      if (!is_flat) each->sizes.push_back(old.width()), each->strides.push_back(old.strides.back());
      if (is_flat && is_input(each) && each->strides.back() == 0) each->sizes.back() = 1;
    }
  }

  bool is_input(const Tensor* tensor) const {
    return std::any_of(inputs_.begin(), inputs_.end(), [&](const Tensor& each) { return &each == tensor; });
  }

  void find_widths() {
    const auto joined = [](int64_t a, int64_t b) {
      require(a == b || a == 1 || b == 1, "elementwise: the widths differ");
      return a == 1 ? b : a;
    };
    for (Instruction& each : code_) {
      if (each.operation == kLoad) each.width = inputs_[static_cast<int>(each.literal)].width();
      for (int operand : each.operands) {
        if (each.operation > kWidth) each.width = joined(each.width, code_[operand].width);
      }
      widest_ = std::max(widest_, each.width);
    }
    for (size_t index = 0; index < outputs_.size(); ++index) {
      const int64_t width = outputs_[index].width();
      require(joined(width, code_[stored_[index]].width) == width, "elementwise: a result is too narrow");
      widest_ = std::max(widest_, width);
    }
  }

  // Those that are the same in every row and tile, as constants and weights are.
  void find_fixed_values() {
    std::vector<char> moves;
    for (const Instruction& each : code_) {
      bool own = each.width != 1 && widest_ > tile_width();
      if (each.operation == kLoad) {
        const Tensor& x = inputs_[static_cast<int>(each.literal)];
        own |=
            std::any_of(x.strides.begin(), x.strides.end() - 1, [](int64_t stride) { return stride != 0; });
      }
      for (int operand : each.operands) own |= each.operation > kConstant && moves[operand];
      (own ? moving_ : fixed_).push_back(moves.size());
      moves.push_back(own);
    }
  }

  // A value that is new in each row gives up its memory after its last use, so that a row's work stays in the
  // first-level cache.
  void assign_slots() {
    const int count = code_.size();
    const bool is_tiled = !has_reductions_ && widest_ > kTile;
    std::vector<int> last_uses(count);
    for (int index = 0; index < count; ++index) {
      const Instruction& each = code_[index];
      bool varies = false;
      if (each.operation == kLoad) {
        const Tensor& x = inputs_[static_cast<int>(each.literal)];
        varies = is_tiled ? x.width() > 1 : x.rank() > 1 && x.strides[x.rank() - 2] != 0;
      }
      for (int operand : each.operands) {
        if (each.operation > kConstant) varies |= varies_[operand], last_uses[operand] = index;
      }
      varies_.push_back(varies);
    }
    for (int stored : stored_) last_uses[stored] = count;
    // The extra vector keeps the rows of different values in different sets of the cache.
    const int64_t row_floats = round_up(tile_width(), kLanes) + kLanes;
    const auto shares_a_slot = [&](int index) { return varies_[index] && code_[index].width != 1; };
    std::vector<int64_t> free;
    for (int index = 0; index < count; ++index) {
      if (shares_a_slot(index) && !free.empty()) {
        slots_.push_back(free.back());
        free.pop_back();
      } else {
        slots_.push_back(floats_);
        floats_ += code_[index].width == 1 ? kLanes : row_floats;
      }
      for (int earlier = 0; earlier < index; ++earlier) {
        if (shares_a_slot(earlier) && last_uses[earlier] == index) free.push_back(slots_[earlier]);
      }
    }
  }

  std::vector<Tensor> inputs_, outputs_;
  std::vector<Instruction> code_;
  std::vector<int> stored_, fixed_, moving_;
  std::vector<int64_t> slots_;  // where each value starts in a thread's floats
  std::vector<char> varies_;
  int64_t widest_ = 1, floats_ = 0;
  bool has_reductions_ = false;
};

}  // namespace

ASCEND_KERNEL(elementwise) {
  return [chain = Chain(arguments)](Team& team) { chain.run(team); };
}

}  // namespace ascend
