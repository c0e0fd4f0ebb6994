// Checks an attention's operands, and shares its items among the threads.
#include "attend.h"

#include "attend_worker.h"

namespace ascend {
namespace {

constexpr int64_t kFewestKeysPerPart = 64;

// Says whether all of this thread's weighted sums were finite.
template <typename T>
bool attend_once(const Attention& attention, const std::vector<Sequence>& sequences, bool thorough,
                 Team& team) {
  static thread_local Scratch scratch;
  static thread_local std::vector<Item> items;
  Worker<T> worker(attention, thorough);
  items.clear();
  int64_t most_keys = 0, most_queries = 0;
  for (const Sequence& sequence : sequences) {
    for (int64_t kv_head = 0; kv_head < attention.keys.sizes[2]; ++kv_head) {
      for (int64_t first = 0; first < sequence.query_count; first += worker.queries_per_item()) {
        const Range queries{first, std::min(sequence.query_count, first + worker.queries_per_item())};
        const Range keys = visible_keys(attention, sequence, queries);
        items.push_back({&sequence, kv_head, queries, keys});
        most_keys = std::max(most_keys, keys.end - keys.begin);
        most_queries = std::max(most_queries, queries.end - queries.begin);
      }
    }
  }
  const int64_t count = items.size(), stride = worker.state_floats(most_queries);
  // Too few items to keep the threads level: they split each item's keys instead.
  const bool uneven = count % team.size != 0 && count < 4 * team.size;
  const int64_t parts = uneven ? std::clamp<int64_t>(most_keys / kFewestKeysPerPart, 1, team.size) : 1;
  static thread_local std::vector<Item> assigned;
  assigned.clear();
  for (int64_t index = team.rank; index < count * parts; index += team.size) {
    Range& keys = assigned.emplace_back(items[index / parts]).keys;
    const Range part = split(keys.end - keys.begin, index % parts, parts);
    keys = {keys.begin + part.begin, keys.begin + part.end};
  }
  float* states = parts == 1 ? scratch.get<float>(stride) : team.shared_floats(count * parts * stride);
  for (size_t item = 0; item < assigned.size(); ++item) {
    float* state = parts == 1 ? states : states + (team.rank + item * team.size) * stride;
    worker.accumulate(assigned[item], item + 1 < assigned.size() ? &assigned[item + 1] : nullptr, state);
    if (parts == 1) worker.finish(assigned[item], state, 1, 0);
  }
  if (parts == 1) return worker.stayed_finite();
  team.barrier();
  for (int64_t index = team.rank; index < count; index += team.size) {
    worker.finish(items[index], states + index * parts * stride, parts, stride);
  }
  return worker.stayed_finite();
}

bool holds_for_all(bool own, Team& team) {
  // The shared floats are in use before and after.
  team.barrier();
  float* answers = team.shared_floats(team.size);
  answers[team.rank] = own;
  team.barrier();
  const bool all = std::count(answers, answers + team.size, 0.f) == 0;
  team.barrier();
  return all;
}

template <typename T>
void attend_as(const Attention& attention, const std::vector<Sequence>& sequences, Team& team) {
  const bool finite = attend_once<T>(attention, sequences, false, team);
  // In eager, a NaN or an infinity that one query sees also reaches the others, through their weights of 0.
  // Items that skipped that key must then read it after all.
  const int64_t queries = attention.query.sizes[1],
                group = attention.query.sizes[2] / attention.keys.sizes[2];
  const bool items_differ = attention.mask && queries > queries_per_item(group);
  if (items_differ && !holds_for_all(finite, team)) attend_once<T>(attention, sequences, true, team);
}

}  // namespace

Attention Attention::of(const Arguments& arguments) {
  Attention attention{arguments.tensor("out"), arguments.tensor("query"), arguments.tensor("key_cache"),
                      arguments.tensor("value_cache")};
  attention.rotary_query = arguments.optional_tensor("rotary_query");
  attention.rotary_keys = arguments.optional_tensor("rotary_keys");
  attention.scale = arguments.scalar("scale");
  attention.causal = arguments.scalar("causal");
  return attention;
}

void Attention::check() const {
  require_float_rows(out, query);
  require(keys.holds_rows() && values.holds_rows(), "attention: expected caches with contiguous rows");
  require(out.rank() == 4 && query.rank() == 4 && keys.rank() == 4 && values.rank() == 4,
          "attention: wrong rank");
  const DType stored = byte_values ? DType::kInt8 : query.dtype;
  require(keys.dtype == stored && values.dtype == stored, "attention: the dtypes differ");
  for (const Tensor& scales : {key_scales, value_scales}) {
    require(
        !byte_values || (byte_values.holds_rows() && byte_values.dtype == DType::kFloat &&
                         byte_values.sizes == std::vector<int64_t>{256} && scales.dtype == DType::kFloat &&
                         scales.sizes == std::vector(keys.sizes.begin(), keys.sizes.end() - 1)),
        "attention: a cache of bytes needs 256 values, and a scale for each slot and head");
  }
  for (int dim = 0; dim < 3; ++dim) {
    require(out.sizes[dim] == query.sizes[dim] && values.sizes[dim] == keys.sizes[dim],
            "attention: the shapes differ");
  }
  require(keys.width() == query.width() && out.width() == values.width(), "attention: the head sizes differ");
  require(keys.sizes[2] > 0 && query.sizes[2] > 0 && query.sizes[2] % keys.sizes[2] == 0,
          "attention: the query heads must be a multiple of the KV heads");
  for (const Tensor& by_head : {sinks, alibi_slopes}) {
    require(!by_head || (by_head.holds_float_rows() && by_head.sizes == std::vector{query.sizes[2]}),
            "attention: wrong sinks or slopes");
  }
  require(!log_sums || (log_sums.dtype == DType::kFloat &&
                        log_sums.sizes == std::vector(out.sizes.begin(), out.sizes.end() - 1)),
          "attention: wrong shape for the log sums");
  if (!rotary_query) return;
  for (const auto& [rotary, main] : {std::pair{rotary_query, query}, {rotary_keys, keys}}) {
    require(rotary.holds_float_rows() && rotary.dtype == main.dtype && rotary.rank() == 4 &&
                rotary.width() == rotary_query.width() &&
                std::equal(main.sizes.begin(), main.sizes.end() - 1, rotary.sizes.begin()),
            "attention: the rotary channels do not fit");
  }
}

Range visible_keys(const Attention& attention, const Sequence& sequence, Range queries) {
  const int64_t first = sequence.first_position + queries.begin,
                last = sequence.first_position + queries.end - 1;
  Range keys{0, sequence.key_count};
  if (attention.window > 0)
    keys = {std::max<int64_t>(0, first - attention.window + 1), std::min(keys.end, last + attention.window)};
  if (attention.chunk > 0) keys.begin = std::max(keys.begin, first - first % attention.chunk);
  if (attention.causal) keys.end = std::min(keys.end, last + 1);
  return {keys.begin, std::max(keys.begin, keys.end)};
}

void attend(const Attention& attention, const std::vector<Sequence>& sequences, Team& team) {
  with_float_type(attention.query.dtype,
                  [&](auto type) { attend_as<decltype(type)>(attention, sequences, team); });
}

}  // namespace ascend
