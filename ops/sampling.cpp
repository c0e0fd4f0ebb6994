// From rows of logits to tokens: the filters, the draw, and what is reported of it. Nothing sorts a whole
// row.
#include <array>
#include <cmath>
#include <numeric>

#include "simd.h"

namespace ascend {
namespace {

void require_logits(const Tensor& logits) {
  require(logits.rank() == 2 && logits.holds_float_rows() && logits.width() > 0, "expected rows of logits");
}

void require_vectors(int64_t count, std::initializer_list<const Tensor*> vectors) {
  for (const Tensor* each : vectors)
    require(!*each || (each->holds_integers(1) && each->sizes[0] >= count),
            "expected an integer for each row");
}

// A row as floats, with -inf up to a whole vector.
float* floats_of(const Tensor& logits, int64_t row) {
  static thread_local Scratch scratch;
  const int64_t width = logits.width();
  float* values = scratch.get<float>(width + kLanes);
  widen(logits.dtype, logits.row(row), width, values);
  std::fill(values + width, values + round_up(width, kLanes), -kInfinity);
  return values;
}

float setting(const Tensor& table, int64_t index) {
  require_index(index, 0, table.sizes[0], "a request's state");
  return read_float(table.dtype, table.at(index));
}

ASCEND_INLINE bool any(Ints lanes) { return sum((Vec)(lanes & (Ints)splat(1.f))) != 0; }

template <typename Body>
Task for_each_row(int64_t count, Body body) {
  return [=](Team& team) {
    const Range rows = team.share(count);
    for (int64_t row = rows.begin; row < rows.end; ++row) body(row);
  };
}

// MurmurHash3 of the seed, the position and a token, as on vLLM's GPUs, so that a seed gives the same noise.
class Noise {
 public:
  Noise(uint64_t seed, uint32_t position, bool in_doubles)
      : in_doubles_(in_doubles), low_(key(0, seed, position)), high_(key(0x9e3779b9, seed, position)) {}

  // At least each token's noise, without a logarithm: a float's bits are a little less than its own.
  ASCEND_INLINE Vec bound(Bits tokens) const {
    const Bits random = in_doubles_ ? ~hash(high_, tokens) : hash(low_, tokens);
    const Vec bits = __builtin_convertvector((Ints) __builtin_convertvector((Ints)(random >> 8), Vec), Vec);
    return (151.01f - bits * 0x1p-23f) * float(M_LN2);
  }

  double added_to(float logit, uint32_t token) const {
    const uint64_t low = hash(low_, token), high = hash(high_, token);
    if (!in_doubles_) return logit + float(-std::log(-std::log1p((low + 0.5) * -0x1p-32)));
    return logit - std::log(-std::log(std::min((((high << 32 | low) >> 11) + 0.5) * 0x1p-53, 1 - 0x1p-53)));
  }

 private:
  template <typename T>
  static ASCEND_INLINE T absorb(uint32_t state, T word) {
    word *= 0xcc9e2d51;
    word = (word << 15 | word >> 17) * 0x1b873593 ^ state;
    return (word << 13 | word >> 19) * 5 + 0xe6546b64;
  }

  template <typename T>
  static ASCEND_INLINE T hash(uint32_t state, T token) {
    T bits = absorb(state, token) ^ 16;
    bits = (bits ^ bits >> 16) * 0x85ebca6b;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35;
    return bits ^ bits >> 16;
  }

  static uint32_t key(uint32_t state, uint64_t seed, uint32_t position) {
    return absorb(absorb(absorb(state, uint32_t(seed)), uint32_t(seed >> 32)), position);
  }

  const bool in_doubles_;
  const uint32_t low_, high_;
};

// The first NaN, or else the first of the largest. Few tokens can still win, and only those get exact noise.
int64_t draw(const float* logits, int64_t count, float temperature, const std::optional<Noise>& noise) {
  int64_t winner = 0;
  double best = -kInfinity;
  float to_beat = -kInfinity;
  for (int64_t first = 0; first < count; first += kLanes) {
    Vec values = load(logits + first);
    if (temperature != 1) values /= temperature;
    const Vec most = noise ? values + noise->bound((Bits)(lane_numbers() + int32_t(first))) : values;
    if (!any(~(most <= to_beat))) continue;
    for (int lane = 0; lane < kLanes && first + lane < count; ++lane) {
      if (most[lane] <= to_beat) continue;
      const double score = noise ? noise->added_to(values[lane], first + lane) : values[lane];
      if (std::isnan(score)) return first + lane;
      if (score <= best) continue;
      best = score, winner = first + lane, to_beat = best;
      if (to_beat > best) to_beat = std::nextafter(to_beat, -kInfinity);
    }
  }
  return winner;
}

// Puts tokens into bins by their distance from the largest, and sorts only the bin where a sum is reached.
class Cut {
 public:
  Cut(float* logits, int64_t count, float top) : logits_(logits), count_(count), top_(top) {}

  // Tokens that tie with the last one stay.
  void keep_count(int64_t wanted) {
    const auto tokens = dropped_of_boundary(false, [&](double) { return wanted; });
    for (const int32_t token : tokens)
      logits_[token] = logits_[token] < last_kept_ ? -kInfinity : logits_[token];
  }

  void keep_share(double share) {
    for (const int32_t token : dropped_of_boundary(true, [&](double total) { return share * total; }))
      logits_[token] = -kInfinity;
  }

 private:
  static constexpr int kBins = 2048;

  ASCEND_INLINE Ints bins_of(Vec values) const {
    const Vec distance = (top_ - values) * 64;
    return __builtin_convertvector(distance < kBins - 1 ? distance : splat(kBins - 1), Ints);
  }

  // Masks every bin beyond the boundary, and gives the boundary's tokens after the one that reaches the goal.
  template <typename Goal>
  std::vector<int32_t> dropped_of_boundary(bool by_probability, Goal goal_of) {
    const auto weigh = [&](Vec values) {
      return by_probability ? exp(values - top_) : values > -kInfinity ? splat(1) : Vec{};
    };
    std::array<double, kBins> sums{};
    for (int64_t first = 0; first < count_; first += kLanes) {
      const Vec values = load(logits_ + first);
      if (!any(values > -kInfinity)) continue;
      const Vec weights = weigh(values);
      const Ints bins = bins_of(values);
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) sums[bins[lane]] += weights[lane];
    }
    double left = goal_of(std::accumulate(sums.begin(), sums.end(), 0.0));
    int boundary = 0;
    for (; boundary < kBins - 1 && sums[boundary] < left; ++boundary) left -= sums[boundary];

    std::vector<int32_t> tokens;
    for (int64_t first = 0; first < count_; first += kLanes) {
      const Vec values = load(logits_ + first);
      const Ints bins = bins_of(values), found = (bins == boundary) & (values > -kInfinity);
      store(logits_ + first, bins > boundary ? splat(-kInfinity) : values);
      if (!any(found)) continue;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (found[lane]) tokens.push_back(first + lane);
      }
    }
    std::stable_sort(tokens.begin(), tokens.end(),
                     [&](int32_t a, int32_t b) { return logits_[a] > logits_[b]; });
    auto next = tokens.begin();
    while (next != tokens.end() && (next == tokens.begin() || left > 0))
      last_kept_ = logits_[*next++], left -= weigh(splat(last_kept_))[0];
    return {next, tokens.end()};
  }

  float* const logits_;
  const int64_t count_;
  const float top_;
  float last_kept_ = -kInfinity;
};

ASCEND_INLINE Ints bits_of_tokens(const Tensor& words, int64_t row, int64_t first) {
  return ((Ints{} + words.row_as<int32_t>(row)[first / 32]) >> (lane_numbers() + int32_t(first % 32)) & 1) !=
         0;
}

void require_bits(const Tensor& words, int64_t count) {
  require(
      words.rank() == 2 && words.dtype == DType::kInt32 && words.holds_rows() && 32 * words.width() >= count,
      "expected a bit for each token");
}

}  // namespace

// The Gumbel-max trick. `states` gives each row's place in `temperatures` and `seeds`, or is negative for
// padding.
ASCEND_KERNEL(draw_tokens) {
  const Tensor &out = arguments.tensor("out"), &logits = arguments.tensor("logits");
  const Tensor &states = arguments.tensor("states"), &positions = arguments.tensor("positions");
  const Tensor &temperatures = arguments.tensor("temperatures"), &seeds = arguments.tensor("seeds");
  const Tensor& draft_steps = arguments.optional_tensor("draft_steps");
  const bool scales = arguments.scalar("scales"), in_doubles = arguments.scalar("in_doubles");
  const int64_t salt = arguments.scalar("salt");
  require_logits(logits);
  require_vectors(logits.rows(), {&out, &states, &positions, &draft_steps});
  require(out.dtype == DType::kInt64 && temperatures.rank() == 1 && temperatures.dtype <= DType::kHalf,
          "draw_tokens: wrong tokens or temperatures");
  require_vectors(temperatures.sizes[0], {&seeds});
  return for_each_row(logits.rows(), [=](int64_t row) {
    const int64_t state = states.integer(row);
    const float temperature = state < 0 ? 0 : setting(temperatures, state);
    std::optional<Noise> noise;
    if (temperature != 0) {
      const uint64_t step = draft_steps ? draft_steps.integer(row) : 0;
      noise.emplace(seeds.integer(state) ^ step << 32, positions.integer(row) + salt, in_doubles);
    }
    *reinterpret_cast<int64_t*>(out.at(row)) =
        draw(floats_of(logits, row), logits.width(), noise && scales ? temperature : 1, noise);
  });
}

// Top-k, and then top-p of what is left. A row with NaN or +inf has no probabilities, and stays as it is.
ASCEND_KERNEL(keep_likeliest) {
  const Tensor& logits = arguments.tensor("logits");
  const Tensor &top_k = arguments.optional_tensor("top_k"), &top_p = arguments.optional_tensor("top_p");
  require_logits(logits);
  require_vectors(logits.rows(), {&top_k});
  require(!top_p || (top_p.rank() == 1 && top_p.dtype <= DType::kHalf), "keep_likeliest: wrong top_p");
  return for_each_row(logits.rows(), [=](int64_t row) {
    const int64_t width = logits.width(), count = top_k ? top_k.integer(row) : width;
    const float share = top_p ? setting(top_p, row) : 1;
    if (count >= width && share >= 1) return;
    float* values = floats_of(logits, row);
    const float top = largest_or_nan(values, width);
    if (!std::isfinite(top)) return;
    Cut cut(values, width, top);
    if (count < width) cut.keep_count(count);
    if (share < 1) cut.keep_share(share);
    narrow(values, width, logits.dtype, logits.row(row));
  });
}

// A row's `drafted` tokens, the last of which is its own input, count as output too.
ASCEND_KERNEL(apply_penalties) {
  const Tensor &logits = arguments.tensor("logits"), &states = arguments.tensor("states");
  const Tensor &inputs = arguments.tensor("inputs"), &drafted = arguments.tensor("drafted");
  const Tensor &in_prompt = arguments.tensor("in_prompt"), &output_counts = arguments.tensor("output_counts");
  const std::array penalties{arguments.tensor("repetition"), arguments.tensor("frequency"),
                             arguments.tensor("presence")};
  require_logits(logits);
  require_vectors(logits.rows(), {&states, &inputs, &drafted});
  require_bits(in_prompt, logits.width());
  require_bits(output_counts, 32 * logits.width());
  for (const Tensor& each : penalties)
    require(each.rank() == 1 && each.dtype <= DType::kHalf, "wrong penalties");
  return for_each_row(logits.rows(), [=](int64_t row) {
    static thread_local Scratch scratch;
    const int64_t width = logits.width(), state = states.integer(row);
    const float repetition = setting(penalties[0], state), frequency = setting(penalties[1], state);
    const float presence = setting(penalties[2], state);
    if (repetition == 1 && frequency == 0 && presence == 0) return;
    require_index(state, 0, std::min(in_prompt.rows(), output_counts.rows()), "a request's state");
    require_index(drafted.integer(row), 0, row + 1, "a draft's length");
    int32_t* counts = scratch.get<int32_t>(width + kLanes);
    std::copy_n(output_counts.row_as<int32_t>(state), width, counts);
    for (int64_t at = row - drafted.integer(row) + 1; at <= row; ++at) {
      if (const int64_t token = inputs.integer(at); token >= 0 && token < width) ++counts[token];
    }
    float* values = floats_of(logits, row);
    for (int64_t first = 0; first < width; first += kLanes) {
      const Ints times = read_as<Ints>(counts + first);
      Vec each = load(values + first);
      const Vec factor = each > 0 ? splat(1 / repetition) : splat(repetition);
      each = (bits_of_tokens(in_prompt, state, first) | (times > 0)) ? each * factor : each;
      store(values + first,
            each - frequency * __builtin_convertvector(times, Vec) - (times > 0 ? splat(presence) : Vec{}));
    }
    narrow(values, width, logits.dtype, logits.row(row));
  });
}

// `rows` gives the row of logits that each mask is for, or is negative.
ASCEND_KERNEL(keep_allowed) {
  const Tensor &logits = arguments.tensor("logits"), &masks = arguments.tensor("masks"),
               &rows = arguments.tensor("rows");
  require_logits(logits);
  require_bits(masks, logits.width());
  require_vectors(masks.rows(), {&rows});
  return for_each_row(masks.rows(), [=](int64_t mask) {
    const int64_t row = rows.integer(mask);
    if (row < 0) return;
    require_index(row, 0, logits.rows(), "a mask's row");
    float* values = floats_of(logits, row);
    for (int64_t first = 0; first < logits.width(); first += kLanes)
      store(values + first, bits_of_tokens(masks, mask, first) ? load(values + first) : splat(-kInfinity));
    narrow(values, logits.width(), logits.dtype, logits.row(row));
  });
}

ASCEND_KERNEL(gather_logprobs) {
  const Tensor &out = arguments.tensor("out"), &logits = arguments.tensor("logits"),
               &tokens = arguments.tensor("tokens");
  require_logits(logits);
  require(tokens.holds_integers(2) && tokens.rows() == logits.rows() && out.sizes == tokens.sizes &&
              out.dtype == DType::kFloat,
          "gather_logprobs: expected a float for each token");
  return for_each_row(logits.rows(), [=](int64_t row) {
    const float *values = floats_of(logits, row), top = largest_or_nan(values, logits.width());
    double total = 0;
    for (int64_t first = 0; first < logits.width(); first += kLanes)
      total += sum(exp(load(values + first) - top));
    for (int64_t column = 0; column < tokens.width(); ++column) {
      const int64_t token = tokens.integer(row, column);
      require_index(token, 0, logits.width(), "a token");
      *reinterpret_cast<float*>(out.at(row, column)) = values[token] - top - std::log(total);
    }
  });
}

// How many logits are at least the token's own.
ASCEND_KERNEL(rank_tokens) {
  const Tensor &out = arguments.tensor("out"), &logits = arguments.tensor("logits"),
               &tokens = arguments.tensor("tokens");
  require_logits(logits);
  require_vectors(logits.rows(), {&out, &tokens});
  require(out.dtype == DType::kInt64, "rank_tokens: expected ranks in int64");
  return for_each_row(logits.rows(), [=](int64_t row) {
    require_index(tokens.integer(row), 0, logits.width(), "a token");
    const float *values = floats_of(logits, row), own = values[tokens.integer(row)];
    Vec counts{};
    for (int64_t first = 0; first < logits.width(); first += kLanes)
      counts += (load(values + first) >= own) & (lane_numbers() < int32_t(logits.width() - first)) ? splat(1)
                                                                                                   : Vec{};
    *reinterpret_cast<int64_t*>(out.at(row)) = sum(counts);
  });
}

}  // namespace ascend
