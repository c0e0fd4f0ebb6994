// Prepares a row program for its operands: the rows, each value's width and memory, and the passes over a
// row.
#pragma once

#include <array>

#include "chain_steps.h"

namespace ascend {

constexpr int64_t kTile = 1024;

struct Instruction {
  int operation;
  std::array<int, 3> operands;  // the last is repeated if there are fewer
  float literal;
  int64_t width = 1;  // a value of width 1 is held as a whole vector of copies
};

class ChainPlan {
 public:
  explicit ChainPlan(const Arguments& arguments) {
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
    plan_passes();
  }

 protected:
  struct PlannedStep {
    ChainStep step;
    // What a load, a store or a result of the chain refers to. For arithmetic, the instruction.
    int index;
  };

  // One instruction with no steps, or several whose values go from step to step in registers.
  struct Pass {
    std::vector<int> members;
    std::vector<PlannedStep> steps;
    // The values of width 1 that its steps read, for each of the vectors that they hold.
    std::vector<int> numbers;
  };

  const Tensor& input_of(int load) const { return inputs_[static_cast<int>(code_[load].literal)]; }
  bool is_read_in_place(int index) const {
    return code_[index].operation == kLoad && input_of(index).dtype == DType::kFloat;
  }

  int64_t tile_width() const { return has_reductions_ ? widest_ : std::min(widest_, kTile); }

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
        floats_ += code_[index].width == 1 ? kHeldVectors * kLanes : row_floats;
      }
      for (int earlier = 0; earlier < index; ++earlier) {
        if (shares_a_slot(earlier) && last_uses[earlier] == index) free.push_back(slots_[earlier]);
      }
    }
  }

  bool can_be_a_step(int index) const {
    const Instruction& each = code_[index];
    const bool is_simple =
        each.operation == kLoad ? input_of(index).holds_float_rows() : is_cheap(each.operation);
    return is_simple && varies_[index] && each.width == widest_ && widest_ != 1;
  }

  void plan_passes() {
    is_written_by_a_step_.resize(outputs_.size());
    std::vector<int> pending;
    const auto finish = [&] {
      if (!pending.empty()) passes_.push_back({pending, steps_of(pending), numbers_of(pending)});
      pending.clear();
    };
    for (const int index : moving_) {
      if (can_be_a_step(index)) {
        // An instruction takes at most three steps, and each result one.
        if (3 * (pending.size() + 1) + outputs_.size() > kMostSteps) finish();
        pending.push_back(index);
        continue;
      }
      // It may go before the pending ones if it neither reads their values nor takes their memory.
      const auto is_read = [&](int other) { return reads(index, other) > 0; };
      if ((varies_[index] && code_[index].width != 1) || std::any_of(pending.begin(), pending.end(), is_read))
        finish();
      passes_.push_back({{index}, {}, {}});
    }
    finish();
  }

  std::vector<int> numbers_of(const std::vector<int>& members) const {
    std::vector<int> numbers;
    for (int index = 0; index < members.back(); ++index) {
      const auto is_reader = [&](int member) { return reads(member, index) > 0; };
      if (code_[index].width == 1 && std::any_of(members.begin(), members.end(), is_reader))
        numbers.push_back(index);
    }
    return numbers;
  }

  // How many of its operands are that value.
  int reads(int reader, int value) const {
    const auto& [operation, operands, literal, width] = code_[reader];
    return operation <= kConstant ? 0
                                  : std::count(operands.begin(), operands.begin() + arity(operation), value);
  }

  std::vector<PlannedStep> steps_of(std::vector<int> members) {
    std::vector<PlannedStep> steps;
    if (3 * members.size() + outputs_.size() > kMostSteps) return steps;
    std::erase_if(members, [&](int index) { return is_read_in_place(index); });
    for (size_t at = 0; at < members.size(); ++at) {
      const int index = members[at], next = at + 1 < members.size() ? members[at + 1] : -1;
      const Instruction& each = code_[index];
      ChainStep step{each.operation, each.operation == kLoad ? input_of(index).dtype : DType::kFloat};
      if (each.operation != kLoad) {
        const auto begin = each.operands.begin(), end = begin + arity(each.operation);
        auto held = at > 0 ? std::find(begin, end, members[at - 1]) : end;
        if (held == end) {
          held = std::find_if(begin, end, [&](int operand) { return code_[operand].width != 1; });
          steps.push_back({{kStepRecall}, *held});
        }
        step.held = held - begin;
        for (int which = 0; which < 3; ++which)
          step.masks[which] = -int64_t{code_[each.operands[which]].width != 1};
      }
      steps.push_back({step, index});
      int readers = next >= 0 && reads(next, index) ? -1 : 0;
      for (size_t reader = index + 1; reader < code_.size(); ++reader) readers += reads(reader, index);
      for (size_t output = 0; output < outputs_.size(); ++output) {
        if (stored_[output] != index) continue;
        is_written_by_a_step_[output] = outputs_[output].holds_float_rows();
        if (is_written_by_a_step_[output])
          steps.push_back({{kStepWrite, outputs_[output].dtype}, int(output)});
        readers += !is_written_by_a_step_[output];
      }
      if (readers > 0) steps.push_back({{kStepKeep}, index});
    }
    return steps;
  }

  static constexpr size_t kMostSteps = 96;
  std::vector<Pass> passes_;
  std::vector<char> is_written_by_a_step_;
  std::vector<Tensor> inputs_, outputs_;
  std::vector<Instruction> code_;
  std::vector<int> stored_, fixed_, moving_;
  std::vector<int64_t> slots_;  // where each value starts in a thread's floats
  std::vector<char> varies_;
  int64_t widest_ = 1, floats_ = 0;
  bool has_reductions_ = false;
};

}  // namespace ascend
