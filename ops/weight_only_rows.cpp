// A weight whose codes are contiguous along the channels. A step is one full-width load of them.
#include <cmath>
#include <numeric>
#include <span>

#include "code_steps.h"
#include "dot.h"
#include "weight_only.h"

namespace ascend {
namespace {

constexpr int64_t kMostRows = 64, kStepBytes = sizeof(Bits), kAheadBytes = 2048;
// Memory delivers most when a core reads several distant streams at once. A block has a run of outputs from
// each.
constexpr int64_t kStreams = 4, kLongestRun = 16, kBlock = kStreams * kLongestRun;
// A tile's part of x stays in the first-level cache while a block of outputs passes.
constexpr int64_t kHighestTile = 8, kPartBytes = 18 << 10;

constexpr int columns_of_tile(int rows) { return rows == 1 ? 4 : rows <= 4 ? 2 : 1; }

struct CodeStep {
  Ints groups;                  // of each lane, counted from first_group
  int32_t offset, first_group;  // the former in bytes
};

// Rounding x to words errs by at most 2^-13 of its root mean square, which a few outliers can make far larger
// than the other values. If the outliers' weights are small, that error is much of the result. So the root
// mean square must be near the geometric mean, which is read from the exponents. Zeros count in neither.
bool suits_words(const Tensor& x, int64_t row) {
  static thread_local Scratch scratch;
  float* values = scratch.get<float>(x.width() + kLanes);
  widen(x.dtype, x.row(row), x.width(), values);
  Vec squares{};
  Ints exponents{}, counts{};
#pragma GCC unroll 4
  for (int64_t at = 0; at < x.width(); at += kLanes) {
    const Vec value = load(values + at);
    squares += value * value;
    exponents += (Ints)((Bits)value << 1 >> 24);
    counts -= value != 0;
  }
  const float count = sum(__builtin_convertvector(counts, Vec));
  if (count == 0) return true;
  const float typical_exponent = sum(__builtin_convertvector(exponents, Vec)) / count - 126.5f;
  const float spread = 0.5f * std::log2(sum(squares) / count) - typical_exponent;
  // It is not finite where a value is not, or where the squares overflow or vanish.
  return std::isfinite(spread) && spread < (x.dtype == DType::kHalf ? 4 : 5);
}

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
            step.groups[lane] = group, spans_groups |= group > 0;
          }
        }
        steps.push_back(step);
      }
    }
  }

  const int codes;  // in a lane
  int64_t row_bytes;
  bool spans_groups = false;  // whether any step does
  std::vector<CodeStep> steps;
  std::vector<int32_t> channels;  // [step, code, lane]; the depth stands for none
};

// Some rows of x against one block of outputs after another.
template <typename S>
class Multiplier {
 public:
  Multiplier(const WeightOnly& linear, const Plan& plan, std::span<const int64_t> rows)
      : linear_(linear),
        plan_(plan),
        rows_(rows),
        groups_(linear.groups()),
        row_vectors_(plan.steps.size() * S::kPacked),
        centre_(linear.has_addends() ? 1 : linear.origin()) {
    static thread_local Scratch vectors, floats;
    const int64_t count = rows.size(), table = round_up(kBlock * groups_ + kLanes, kLanes);
    packed_ = vectors.get<Vec>(count * row_vectors_);
    tables_ = GroupTables::at(floats.get<float>(3 * table + count * round_up(groups_, kLanes)), table,
                              linear.has_addends());
    group_sums_ = tables_.factors + 3 * table;
    for (int64_t row = 0; row < count; ++row) pack(row);
  }

  void multiply(Range outputs) {
    const int64_t run = rows_.size() == 1 ? kLongestRun : 4;
    const int64_t length = ceil_div(outputs.end - outputs.begin, kStreams);
    for (int64_t first = 0; first < length; first += run) {
      Block block;
      block.length = std::min(run, length - first);
      for (int64_t stream = 0; stream < kStreams; ++stream) {
        // A run that would pass the end repeats some outputs instead.
        const int64_t begin = std::min(outputs.begin + stream * length + first, outputs.end - block.length);
        block.runs[stream] = {begin, begin + block.length};
        block.has_addends |= linear_.read_groups(block.runs[stream], {0, groups_},
                                                 tables_.from(stream * block.length * groups_));
        list_words(block.runs[stream], stream * block.length, block.words);
      }
      multiply(block);
    }
  }

 private:
  static constexpr int kBits = S::kBits;
  using Sums = float[kBlock + kLanes];

  // Its outputs are numbered run after run.
  struct Block {
    Range runs[kStreams];
    int64_t length;
    bool has_addends = false;
    const char* words[kBlock];
  };

  void multiply(const Block& block) {
    const int64_t count = rows_.size(), width = kStreams * block.length;
    for (int64_t top = 0; top < count; top += kHighestTile) {
      const int64_t height = std::min(kHighestTile, count - top);
      alignas(64) Sums sums[kHighestTile];
      for (int64_t row = 0; row < height; ++row) std::fill_n(sums[row], width, 0.f);
      with_tile_rows<kHighestTile>(height, [&](auto rows) {
        if (tables_.centres) return multiply_tile<rows, true, true>(top, block, sums);
        plan_.spans_groups ? multiply_tile<rows, true, false>(top, block, sums)
                           : multiply_tile<rows, false, false>(top, block, sums);
      });
      for (int64_t row = top; row < top + height; ++row) {
        for (int64_t index = 0; block.has_addends && index < width; ++index)
          sums[row - top][index] += added(row, index);
        if (!is_finite_[row]) multiply_in_order(row, width, block.words, sums[row - top]);
        for (int64_t stream = 0; stream < kStreams; ++stream)
          linear_.finish(rows_[row], block.runs[stream], sums[row - top] + stream * block.length);
      }
    }
  }

  // The rows of a tile are interleaved.
  void pack(int64_t row) {
    static thread_local Scratch scratch;
    const int64_t depth = linear_.depth(), top = row - row % kHighestTile;
    const int64_t height = std::min<int64_t>(kHighestTile, std::ssize(rows_) - top);
    float* x = scratch.get<float>(depth + kLanes);
    widen(linear_.x.dtype, linear_.x.row(rows_[row]), depth, x);
    x[depth] = 0;
    float* group_sums = group_sums_ + row * round_up(groups_, kLanes);
    std::fill_n(group_sums, round_up(groups_, kLanes), 0.f);
    Vec *target = packed_ + top * row_vectors_ + (row - top) * S::kPacked, magnitudes{};
    const int32_t* channels = plan_.channels.data();
    for (const CodeStep& step : plan_.steps) {
      Vec values[S::kCodes], total{};
      for (Vec& each : values) {
        each = gather(x, channels, kEveryLane), channels += kLanes;
        total += each, magnitudes += (Vec)((Bits)each & 0x7fffffff);
      }
      S::pack(values, centre_, target);
      target += height * S::kPacked;
      for (int lane = 0; tables_.addends && lane < kLanes; ++lane)
        group_sums[step.first_group + step.groups[lane]] += total[lane];
    }
    is_finite_[row] = S::kRoundsX || std::isfinite(sum(magnitudes) * 512);
  }

  // A row's last step may reach beyond its end, which is harmless unless the weight ends there too.
  void list_words(Range outputs, int64_t index, const char** words) const {
    static thread_local Scratch scratch;
    const Tensor& weight = linear_.words;
    const int64_t padded = round_up(plan_.row_bytes, kStepBytes);
    const char* end = weight.at(weight.sizes[0] - 1) + plan_.row_bytes;
    for (int64_t output = outputs.begin; output < outputs.end; ++output, ++index) {
      words[index] = weight.at(output);
      if (end - words[index] >= padded) continue;
      char* copy = scratch.get<char>(kBlock * padded) + index * padded;
      words[index] = static_cast<char*>(std::memcpy(copy, words[index], plan_.row_bytes));
    }
  }

  template <int kRows, bool kSpansGroups, bool kOwnCentres>
  __attribute__((noinline)) void multiply_tile(int64_t top, const Block& block, Sums* sums) const {
    constexpr int kColumns = columns_of_tile(kRows);
    const Ints common_centres = Ints{} + centre_;
    const int64_t to_centres = kOwnCentres ? tables_.centres - tables_.factors : 0;
    const Bits sign_bits = Bits{} + linear_.sign_bits();
    const int64_t steps = plan_.steps.size(),
                  parts = ceil_div(kRows * row_vectors_ * sizeof(Vec), kPartBytes);
    const int64_t ahead = parts > 1 ? block.length * plan_.row_bytes : kAheadBytes;
    for (int64_t part = 0; part < parts; ++part) {
      const CodeStep *begin = plan_.steps.data() + steps * part / parts,
                     *end = plan_.steps.data() + steps * (part + 1) / parts;
      const Vec* part_of_x = packed_ + top * row_vectors_ + (begin - plan_.steps.data()) * kRows * S::kPacked;
      for (int64_t first = 0; first < kStreams * block.length; first += kColumns) {
        const auto index_of = [&](int column) {
          return (first % kStreams + column) * block.length + first / kStreams;
        };
        const char* columns[kColumns];
        const float* factors[kColumns];
        Vec totals[round_up(kRows * kColumns, 4)] = {};
#pragma GCC unroll 4
        for (int column = 0; column < kColumns; ++column)
          columns[column] = block.words[index_of(column)],
          factors[column] = tables_.factors + index_of(column) * groups_;
        const Vec* x = part_of_x;
        for (const CodeStep* step = begin; step < end; ++step, x += kRows * S::kPacked) {
          const int64_t offset = step->offset, group = step->first_group;
#pragma GCC unroll 4
          for (int column = 0; column < kColumns; ++column) {
            prefetch(columns[column] + offset + ahead);
            const Ints centres = kOwnCentres
                                     ? (Ints)look_up(load(factors[column] + to_centres + group), step->groups)
                                     : common_centres;
            Vec codes[S::kUnpacked];
            S::unpack(read_as<Bits>(columns[column] + offset) ^ sign_bits, centres, codes);
            const Vec scale = kSpansGroups ? look_up(load(factors[column] + group), step->groups)
                                           : splat(factors[column][group]);
#pragma GCC unroll 8
            for (int row = 0; row < kRows; ++row) {
              totals[row * kColumns + column] +=
                  S::template dot<kOwnCentres>(codes, centres, x + row * S::kPacked) * scale;
              // Otherwise GCC starts every sum at once, and spills them.
              if constexpr (kRows > 1) asm volatile("" ::: "memory");
            }
          }
        }
#pragma GCC unroll 2
        for (int at = 0; at < kRows * kColumns; at += 4) {
          const Quad quad = sum_each(totals[at], totals[at + 1], totals[at + 2], totals[at + 3]);
#pragma GCC unroll 4
          for (int each = at; each < at + 4; ++each) {
            if (each < kRows * kColumns) sums[each / kColumns][index_of(each % kColumns)] += quad[each - at];
          }
        }
      }
    }
  }

  // What the zero points and offsets of one output add.
  ASCEND_INLINE float added(int64_t row, int64_t index) const {
    const float* group_sums = group_sums_ + row * round_up(groups_, kLanes);
    Vec total{};
    for (int32_t group = 0; group < groups_; group += kLanes) {
      const Vec addends = load(tables_.addends + index * groups_ + group);
      total += (lane_numbers() + group < int32_t(groups_) ? addends : Vec{}) * load(group_sums + group);
    }
    return sum(total);
  }

  // An addend of 0 would turn an infinite product into NaN, and a sum may overflow before it is scaled.
  void multiply_in_order(int64_t row, int64_t count, const char* const* words, float* sums) const {
    const Tensor& x = linear_.x;
    const char* values = x.row(rows_[row]);
    for (int64_t index = 0; index < count; ++index) {
      sums[index] = 0;
      for (int64_t at = 0; at < linear_.depth(); ++at) {
        const int64_t channel = linear_.channel_of(at / linear_.fields(), at % linear_.fields());
        const int64_t group = index * groups_ + channel / linear_.group_size();
        const int code =
            (words[index][at * kBits / 8] ^ linear_.sign_bits()) >> (at * kBits % 8) & ((1 << kBits) - 1);
        const int centre = tables_.centres ? read_as<int32_t>(tables_.centres + group) : centre_;
        const float weight =
            (code - centre) * tables_.factors[group] + (tables_.addends ? tables_.addends[group] : 0);
        sums[index] += read_float(x.dtype, values + channel * size_of(x.dtype)) * weight;
      }
    }
  }

  const WeightOnly& linear_;
  const Plan& plan_;
  const std::span<const int64_t> rows_;
  const int64_t groups_, row_vectors_;
  const int centre_;
  Vec* packed_;
  GroupTables tables_;
  float* group_sums_;
  bool is_finite_[kMostRows];
};

template <typename S>
void multiply(const WeightOnly& linear, const Plan& plan, std::span<const int64_t> rows, Team& team) {
  for (size_t top = 0; top < rows.size(); top += kMostRows) {
    const size_t height = std::min<size_t>(kMostRows, rows.size() - top);
    Multiplier<S> multiplier(linear, plan, rows.subspan(top, height));
    Pieces pieces = team.pieces(linear.out.width(), kLongestRun, linear.depth() * height);
    while (const auto piece = pieces.take()) multiplier.multiply(*piece);
  }
}

}  // namespace

Task multiply_rows_of_codes(const WeightOnly& linear) {
  const auto in_floats = linear.bits == 4 ? multiply<StepInFloats<4>> : multiply<StepInFloats<8>>;
  const auto in_words = linear.bits == 4 ? multiply<StepInWords<4>> : multiply<StepInWords<8>>;
  const Task in_panels = suits_panels_of_codes(linear) ? multiply_panels_of_codes(linear) : Task();
  std::vector<int64_t> all_rows(linear.x.rows());
  std::iota(all_rows.begin(), all_rows.end(), 0);
  return [=, plan = Plan(linear)](Team& team) {
    if (!linear.is_narrow()) return in_floats(linear, plan, all_rows, team);
    std::vector<int64_t> uneven_rows;
    for (const int64_t row : all_rows) {
      if (!suits_words(linear.x, row)) uneven_rows.push_back(row);
    }
    // The words take every row, so that no row's result depends on another's values.
    if (uneven_rows.size() < all_rows.size()) {
      in_panels ? in_panels(team) : in_words(linear, plan, all_rows, team);
      if (!uneven_rows.empty()) team.barrier();
    }
    in_floats(linear, plan, uneven_rows, team);
  };
}

}  // namespace ascend
