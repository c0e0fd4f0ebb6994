// A weight whose codes are contiguous along the channels. A step is one full-width load, from which masks
// take one code for each lane. x is put in the order that this gives, so the codes are never shuffled.
#include <cmath>

#include "dot.h"
#include "weight_only.h"

namespace ascend {
namespace {

constexpr int64_t kBlock = 48, kMostRows = 64, kStepBytes = sizeof(Bits), kAheadBytes = 4096;

constexpr int columns_of_tile(int rows) { return rows == 1 || (kRegisters == 32 && rows <= 3) ? 4 : 2; }

// A code is masked where it lies in its half of a lane, and x is divided to make up for that.
constexpr int shift_of(int bits, int code) { return code * bits % 16; }

struct CodeStep {
  Ints groups;                  // of each lane, counted from first_group
  int32_t offset, first_group;  // the former in bytes
};

// What depends on the layout alone.
struct Plan {
  explicit Plan(const WeightOnly& linear) : codes(32 / linear.bits) {
    const int64_t fields = linear.fields(), word_bytes = size_of(linear.words.dtype);
    const int64_t group_size = linear.group_size();
    row_bytes = linear.words.width() * word_bytes;
    // Where the fields of a word lie in different groups, each field gets a step of its own.
    const int64_t sections = group_size % (linear.run * fields) == 0 ? 1 : fields;
    for (int64_t offset = 0; offset < row_bytes; offset += kStepBytes) {
      for (int64_t section = 0; section < sections; ++section) {
        CodeStep step{{}, int32_t(offset), -1};
        channels.resize(channels.size() + codes * kLanes, linear.depth());
        for (int lane = 0; lane < kLanes; ++lane) {
          for (int code = 0, found = 0; code < codes; ++code) {
            const int64_t index = (offset / 4 + lane) * codes + code;
            if (index >= linear.depth() || index % sections != section) continue;
            const int64_t channel = linear.channel_of(index / fields, index % fields);
            channels[(steps.size() * codes + code) * kLanes + lane] = channel;
            if (step.first_group < 0) step.first_group = channel / group_size;
            const int64_t group = channel / group_size - step.first_group;
            require(group >= 0 && group < kLanes && (!found++ || step.groups[lane] == group),
                    "weight_only_linear: four bytes of codes span several groups");
            step.groups[lane] = group;
          }
        }
        steps.push_back(step);
      }
    }
  }

  const int codes;  // in a lane
  int64_t row_bytes;
  std::vector<CodeStep> steps;
  std::vector<int32_t> channels;  // [step, code, lane]; the depth stands for none
};

// Some rows of x against one block of outputs after another.
template <int kBits>
class Multiplier {
 public:
  Multiplier(const WeightOnly& linear, const Plan& plan, Range rows)
      : linear_(linear),
        plan_(plan),
        rows_(rows),
        groups_(linear.groups()),
        row_vectors_(plan.steps.size() * (kCodes + 1)),
        centre_(linear.zero_points ? 1 << (kBits - 1) : linear.origin()) {
    static thread_local Scratch vectors, floats;
    const int64_t count = rows.end - rows.begin, table = round_up(kBlock * groups_ + kLanes, kLanes);
    packed_ = vectors.get<Vec>(count * row_vectors_);
    factors_ = floats.get<float>(2 * table + count * round_up(groups_, kLanes));
    addends_ = linear.zero_points || linear.offsets ? factors_ + table : nullptr;
    group_sums_ = factors_ + 2 * table;
    for (int64_t row = 0; row < count; ++row) pack(row);
  }

  void multiply(Range outputs) {
    const int64_t count = rows_.end - rows_.begin;
    linear_.read_groups(outputs, {0, groups_}, centre_, factors_, addends_);
    const char* words[kBlock];
    list_words(outputs, words);
    for (int64_t top = 0; top < count; top += kTileRows) {
      alignas(64) float sums[kTileRows][kBlock + kLanes];
      const int64_t height = std::min<int64_t>(kTileRows, count - top);
      with_tile_rows(height,
                     [&](auto rows) { multiply_tile<rows>(top, words, outputs.end - outputs.begin, sums); });
      for (int64_t row = top; row < top + height; ++row) {
        if (!is_finite_[row]) multiply_in_order(row, outputs, words, sums[row - top]);
        linear_.finish(rows_.begin + row, outputs, sums[row - top]);
      }
    }
  }

 private:
  static constexpr int kCodes = 32 / kBits;

  // Each step gets a vector of x for each code, and then what the codes' centre takes from its sum.
  // The rows of a tile are interleaved.
  void pack(int64_t row) {
    static thread_local Scratch scratch;
    const int64_t depth = linear_.depth(), top = row - row % kTileRows;
    const int64_t height = std::min<int64_t>(kTileRows, rows_.end - rows_.begin - top);
    float* x = scratch.get<float>(depth + kLanes);
    widen(linear_.x.dtype, linear_.x.row(rows_.begin + row), depth, x);
    x[depth] = 0;
    float* group_sums = group_sums_ + row * round_up(groups_, kLanes);
    std::fill_n(group_sums, round_up(groups_, kLanes), 0.f);
    Vec *target = packed_ + top * row_vectors_ + row - top, largest{};
    const int32_t* channels = plan_.channels.data();
    for (const CodeStep& step : plan_.steps) {
      Vec total{};
      for (int code = 0; code < kCodes; ++code, channels += kLanes, target += height) {
        const Vec values = gather(x, channels, kEveryLane);
        *target = values * (1.f / (1 << shift_of(kBits, code)));
        total += values, largest += (Vec)((Bits)values & 0x7fffffff);
      }
      *target = total * -centre_, target += height;
      for (int lane = 0; addends_ && lane < kLanes; ++lane)
        group_sums[step.first_group + step.groups[lane]] += total[lane];
    }
    is_finite_[row] = std::isfinite(sum(largest) * 512);
  }

  // A row's last step may reach beyond its end, which is harmless unless the weight ends there too.
  void list_words(Range outputs, const char** words) const {
    static thread_local Scratch scratch;
    const Tensor& weight = linear_.words;
    const int64_t padded = round_up(plan_.row_bytes, kStepBytes);
    const char* end = weight.at(weight.sizes[0] - 1) + plan_.row_bytes;
    for (int64_t index = 0; index < outputs.end - outputs.begin; ++index) {
      words[index] = weight.at(outputs.begin + index);
      if (end - words[index] >= padded) continue;
      char* copy = scratch.get<char>(kBlock * padded) + index * padded;
      words[index] = static_cast<char*>(std::memcpy(copy, words[index], plan_.row_bytes));
    }
  }

  template <int kRows>
  __attribute__((noinline)) void multiply_tile(int64_t top, const char* const* words, int64_t count,
                                               float (*sums)[kBlock + kLanes]) const {
    constexpr int kColumns = columns_of_tile(kRows);
    const Bits sign_bits = Bits{} + linear_.sign_bits();
    const int64_t ahead = round_up(kAheadBytes, kColumns * plan_.row_bytes);
    for (int64_t first = 0; first < count; first += kColumns) {
      const char* columns[kColumns];
      const float* factors[kColumns];
      Vec totals[kRows][4] = {};
#pragma GCC unroll 4
      for (int column = 0; column < kColumns; ++column) {
        const int64_t index = std::min(first + column, count - 1);
        columns[column] = words[index], factors[column] = factors_ + index * groups_;
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row)
          totals[row][column] = addends_ ? added(top + row, index) : Vec{};
      }
      const Vec* x = packed_ + top * row_vectors_;
      for (const CodeStep& step : plan_.steps) {
        Bits loaded[kColumns];
        Vec partial[kRows][kColumns];
#pragma GCC unroll 4
        for (int column = 0; column < kColumns; ++column) {
          prefetch(columns[column] + step.offset + ahead);
          loaded[column] = read_as<Bits>(columns[column] + step.offset) ^ sign_bits;
#pragma GCC unroll 4
          for (int row = 0; row < kRows; ++row) partial[row][column] = x[kCodes * kRows + row];
        }
#pragma GCC unroll 8
        for (int code = 0; code < kCodes; ++code) {
#pragma GCC unroll 4
          for (int column = 0; column < kColumns; ++column) {
            if (code == kCodes / 2) loaded[column] >>= 16;
            const Bits masked = loaded[column] & (((1 << kBits) - 1) << shift_of(kBits, code));
            const Vec values = __builtin_convertvector((Ints)masked, Vec);
#pragma GCC unroll 4
            for (int row = 0; row < kRows; ++row) partial[row][column] += x[code * kRows + row] * values;
          }
        }
#pragma GCC unroll 4
        for (int column = 0; column < kColumns; ++column) {
          const Vec scale = look_up(load(factors[column] + step.first_group), step.groups);
#pragma GCC unroll 4
          for (int row = 0; row < kRows; ++row) totals[row][column] += partial[row][column] * scale;
        }
        x += (kCodes + 1) * kRows;
      }
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        const Quad quad = sum_each(totals[row][0], totals[row][1], totals[row][2], totals[row][3]);
        std::memcpy(sums[row] + first, &quad, sizeof quad);
      }
    }
  }

  // What the zero points and offsets of one output add, spread over the lanes.
  ASCEND_INLINE Vec added(int64_t row, int64_t index) const {
    const float* group_sums = group_sums_ + row * round_up(groups_, kLanes);
    Vec total{};
    for (int32_t group = 0; group < groups_; group += kLanes) {
      const Vec addends = load(addends_ + index * groups_ + group);
      total += (lane_numbers() + group < int32_t(groups_) ? addends : Vec{}) * load(group_sums + group);
    }
    return total;
  }

  // Taking the centre off afterwards would turn an infinite product into NaN.
  void multiply_in_order(int64_t row, Range outputs, const char* const* words, float* sums) const {
    const Tensor& x = linear_.x;
    const char* values = x.row(rows_.begin + row);
    for (int64_t index = 0; index < outputs.end - outputs.begin; ++index) {
      sums[index] = 0;
      for (int64_t at = 0; at < linear_.depth(); ++at) {
        const int64_t channel = linear_.channel_of(at / linear_.fields(), at % linear_.fields());
        const int64_t group = index * groups_ + channel / linear_.group_size();
        const int code =
            (words[index][at * kBits / 8] ^ linear_.sign_bits()) >> (at * kBits % 8) & ((1 << kBits) - 1);
        const float weight = (code - centre_) * factors_[group] + (addends_ ? addends_[group] : 0);
        sums[index] += read_float(x.dtype, values + channel * size_of(x.dtype)) * weight;
      }
    }
  }

  const WeightOnly& linear_;
  const Plan& plan_;
  const Range rows_;
  const int64_t groups_, row_vectors_;
  const float centre_;
  Vec* packed_;
  float *factors_, *addends_, *group_sums_;
  bool is_finite_[kMostRows];
};

template <int kBits>
void multiply(const WeightOnly& linear, const Plan& plan, Team& team) {
  for (int64_t top = 0; top < linear.x.rows(); top += kMostRows) {
    const Range rows{top, std::min(top + kMostRows, linear.x.rows())};
    Multiplier<kBits> multiplier(linear, plan, rows);
    Pieces pieces = team.pieces(linear.out.width(), kBlock / 3, linear.depth() * (rows.end - rows.begin));
    while (const auto piece = pieces.take()) {
      for (int64_t first = piece->begin; first < piece->end; first += kBlock)
        multiplier.multiply({first, std::min(first + kBlock, piece->end)});
    }
  }
}

}  // namespace

Task multiply_rows_of_codes(const WeightOnly& linear) {
  return [linear, plan = Plan(linear)](Team& team) {
    (linear.bits == 4 ? multiply<4> : multiply<8>)(linear, plan, team);
  };
}

}  // namespace ascend
