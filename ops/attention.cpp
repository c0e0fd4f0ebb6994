// Attention over dense keys and values, after an optional write of new ones at given positions.
// Tensors are [batch, token, head, channel].
#include <cstring>

#include "attend.h"

namespace ascend {
namespace {

struct CacheWrite {
  Tensor key_cache, value_cache, keys, values, positions;

  void check() const {
    require(positions.holds_integers(1), "attention: the positions must be a vector of integers");
    for (const auto& [fresh, cache] : {std::pair{keys, key_cache}, {values, value_cache}}) {
      require_float_rows(fresh, cache);
      require(
          cache.rank() == 4 && cache.sizes[1] == key_cache.sizes[1] && fresh.dtype == cache.dtype &&
              fresh.sizes == std::vector{cache.sizes[0], positions.sizes[0], cache.sizes[2], cache.width()},
          "attention: the new keys and values do not fit the cache");
    }
  }

  // Split by head, so that a position given twice keeps its last value whatever the thread count.
  void run(Team& team) const {
    const int64_t tokens = positions.sizes[0];
    for (int64_t token = 0; token < tokens; ++token)
      require_index(positions.integer(token), 0, key_cache.sizes[1], "cache position");
    for (const auto& [fresh, cache] : {std::pair{&keys, &key_cache}, {&values, &value_cache}}) {
      const int64_t heads = fresh->sizes[2];
      const Range share = team.share(fresh->sizes[0] * heads);
      for (int64_t item = share.begin; item < share.end; ++item) {
        for (int64_t token = 0; token < tokens; ++token) {
          std::memcpy(cache->at(item / heads, positions.integer(token), item % heads),
                      fresh->at(item / heads, token, item % heads), fresh->width() * size_of(fresh->dtype));
        }
      }
    }
  }
};

}  // namespace

ASCEND_KERNEL(dense_write) {
  const CacheWrite write{arguments.tensor("key_cache"), arguments.tensor("value_cache"),
                         arguments.tensor("key"), arguments.tensor("value"), arguments.tensor("positions")};
  write.check();
  return [write](Team& team) { write.run(team); };
}

ASCEND_KERNEL(attention) {
  Attention attention = Attention::of(arguments);
  attention.mask = arguments.optional_tensor("mask");
  attention.plain_softmax = arguments.scalar("plain_softmax");
  attention.sinks = arguments.optional_tensor("sinks");
  attention.softcap = arguments.scalar("softcap");
  const CacheWrite write{attention.keys, attention.values, arguments.optional_tensor("key"),
                         arguments.optional_tensor("value"), arguments.optional_tensor("positions")};
  attention.check();
  const auto& shape = attention.query.sizes;
  const int64_t length = attention.keys.sizes[1];
  require(attention.keys.sizes[0] == shape[0], "attention: the batch sizes differ");
  if (const Tensor& mask = attention.mask) {
    require(mask.sizes == std::vector{shape[0], shape[1], shape[2], length}, "attention: wrong mask shape");
    require(mask.dtype == DType::kBool || mask.dtype <= DType::kHalf, "attention: wrong mask dtype");
  }
  if (write.positions) write.check();
  std::vector<Sequence> sequences;
  for (int64_t batch = 0; batch < shape[0]; ++batch)
    sequences.push_back({batch, 0, shape[1], 0, length, 0, 0});

  return [=](Team& team) {
    if (write.positions) {
      write.run(team);
      team.barrier();
    }
    attend(attention, sequences, team);
  };
}

}  // namespace ascend
