// The indexer of DeepSeek's sparse attention: each token scores its request's cached keys, and keeps the
// best.
#include <cmath>
#include <numeric>

#include "dot.h"

namespace ascend {
namespace {

struct Indexer {
  Tensor indices, scores;       // [token, choice]: the chosen positions in order, then -1; and their scores
  Tensor query, weights;        // [token, head, channel] and [token, head]
  Tensor key_cache;             // [block, slot in the block, channel]
  Tensor block_table, lengths;  // a row, and the number of keys, for each token

  void check() const {
    require_float_rows(scores, query, weights, key_cache);
    require(query.rank() == 3 && key_cache.rank() == 3 && key_cache.sizes[1] > 0 &&
                query.dtype == key_cache.dtype && query.width() == key_cache.width(),
            "indexer: the queries do not fit the cache");
    require(weights.sizes == std::vector{query.sizes[0], query.sizes[1]}, "indexer: wrong weights");
    require(block_table.holds_integers(2) && lengths.holds_integers(1) &&
                block_table.sizes[0] == query.sizes[0] && lengths.sizes[0] == query.sizes[0],
            "indexer: expected a length and a row of the block table for each token");
    require(indices.holds_rows() && indices.dtype == DType::kInt32 && scores.dtype == DType::kFloat &&
                indices.sizes == std::vector{query.sizes[0], scores.width()} && scores.sizes == indices.sizes,
            "indexer: wrong results");
  }

  int64_t checked_longest() const {
    const int64_t block_size = key_cache.sizes[1];
    int64_t longest = 0;
    for (int64_t token = 0; token < query.sizes[0]; ++token) {
      require_index(lengths.integer(token), 0, block_table.width() * block_size + 1, "sequence length");
      for (int64_t block = 0; block < ceil_div(lengths.integer(token), block_size); ++block)
        require_index(block_table.integer(token, block), 0, key_cache.sizes[0], "block id");
      longest = std::max(longest, lengths.integer(token));
    }
    return longest;
  }

  // A key's score is the sum over the heads of weight * relu(query . key).
  template <typename T>
  void score(int64_t token, Range keys, float* all_scores) const {
    static thread_local Scratch packed_memory, weights_memory;
    constexpr int kColumns = tile_columns(kTileRows);
    const int64_t heads = query.sizes[1], depth = query.width(), block_size = key_cache.sizes[1];
    const int64_t vectors = Step<T>::packed_vectors(depth), rows = round_up(heads, kTileRows);
    Vec* packed = packed_memory.get<Vec>(rows * vectors);
    for (int64_t row = 0; row < rows; ++row)
      pack_row(reinterpret_cast<const T*>(query.at(token, std::min(row, heads - 1))), depth, row, packed);
    float* head_weights = weights_memory.get<float>(round_up(heads, kLanes));
    widen(weights.dtype, weights.at(token), heads, head_weights);

    for (int64_t first = keys.begin; first < keys.end; first += kColumns) {
      const T* columns[kColumns];
      for (int column = 0; column < kColumns; ++column) {
        const int64_t key = std::min(first + column, keys.end - 1);
        columns[column] = reinterpret_cast<const T*>(
            key_cache.at(block_table.integer(token, key / block_size), key % block_size));
      }
      Quad totals{}, products[kTileRows];
      for (int64_t top = 0; top < heads; top += kTileRows) {
        dot_tile<T, kTileRows, false>(packed + top * vectors, columns, depth,
                                      reinterpret_cast<float*>(products), 4, 0);
        for (int64_t row = 0; row < std::min<int64_t>(kTileRows, heads - top); ++row)
          totals += head_weights[top + row] * (products[row] < 0 ? Quad{} : products[row]);
      }
      // NaN has no place in an order. It wins, as in torch.topk, and so shows in the attention.
      for (int64_t key = first; key < std::min(first + kColumns, keys.end); ++key)
        all_scores[key] = std::isnan(totals[key - first]) ? kInfinity : totals[key - first];
    }
  }

  void choose(int64_t token, const float* all_scores) const {
    static thread_local std::vector<int32_t> order;
    order.resize(lengths.integer(token));
    std::iota(order.begin(), order.end(), 0);
    const int64_t kept = std::min<int64_t>(order.size(), indices.width());
    std::nth_element(order.begin(), order.begin() + kept, order.end(), [&](int32_t a, int32_t b) {
      return all_scores[a] != all_scores[b] ? all_scores[a] > all_scores[b] : a < b;
    });
    std::sort(order.begin(), order.begin() + kept);
    for (int64_t choice = 0; choice < indices.width(); ++choice) {
      reinterpret_cast<int32_t*>(indices.at(token))[choice] = choice < kept ? order[choice] : -1;
      reinterpret_cast<float*>(scores.at(token))[choice] =
          choice < kept ? all_scores[order[choice]] : -kInfinity;
    }
  }

  // All threads score a token's keys, so that one long request is shared. Each then chooses for one token.
  void run(Team& team) const {
    const int64_t longest = checked_longest(), tokens = query.sizes[0];
    float* all_scores = team.shared_floats(team.size * longest);
    for (int64_t first = 0; first < tokens; first += team.size) {
      for (int64_t token = first; token < std::min<int64_t>(first + team.size, tokens); ++token) {
        with_float_type(query.dtype, [&](auto type) {
          score<decltype(type)>(token, team.share(lengths.integer(token), kColumnGrain),
                                all_scores + (token - first) * longest);
        });
      }
      team.barrier();
      if (first + team.rank < tokens) choose(first + team.rank, all_scores + team.rank * longest);
      team.barrier();
    }
  }
};

}  // namespace

ASCEND_KERNEL(indexer) {
  const Indexer indexer{arguments.tensor("indices"),   arguments.tensor("scores"),
                        arguments.tensor("query"),     arguments.tensor("weights"),
                        arguments.tensor("key_cache"), arguments.tensor("block_table"),
                        arguments.tensor("lengths")};
  indexer.check();
  return [indexer](Team& team) { indexer.run(team); };
}

}  // namespace ascend
