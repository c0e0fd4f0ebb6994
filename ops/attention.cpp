// Attention over dense keys and values, after an optional write of new ones at given positions.
// Tensors are [batch, token, head, channel].
#include <cstring>

#include "attend.h"

namespace ascend {
namespace {

// Split by head, so that a position given twice keeps its last value whatever the thread count.
void write(const Tensor& fresh, const Tensor& cache, const Tensor& positions, Team& team) {
  const int64_t heads = fresh.sizes[2];
  const Range share = team.share(fresh.sizes[0] * heads);
  for (int64_t item = share.begin; item < share.end; ++item) {
    for (int64_t token = 0; token < fresh.sizes[1]; ++token) {
      const int64_t position = positions.integer(token);
      std::memcpy(cache.at(item / heads, position, item % heads), fresh.at(item / heads, token, item % heads),
                  fresh.width() * size_of(fresh.dtype));
    }
  }
}

}  // namespace

ASCEND_KERNEL(attention) {
  const auto& tensors = arguments.tensors;
  Attention attention{tensors.at(0), tensors.at(1), tensors.at(2), tensors.at(3), tensors.at(4)};
  const Tensor &new_keys = tensors.at(5), &new_values = tensors.at(6), &positions = tensors.at(7);
  attention.scale = arguments.scalars.at(0);
  attention.causal = arguments.scalars.at(1);
  attention.check();
  const auto& shape = attention.query.sizes;
  const int64_t length = attention.keys.sizes[1];
  require(attention.keys.sizes[0] == shape[0], "attention: the batch sizes differ");
  if (const Tensor& mask = attention.mask) {
    require(mask.sizes == std::vector{shape[0], shape[1], shape[2], length}, "attention: wrong mask shape");
    require(mask.dtype == DType::kBool || mask.dtype <= DType::kHalf, "attention: wrong mask dtype");
  }
  if (positions) {
    require(positions.holds_integers(1), "attention: the positions must be a vector of integers");
    for (const auto& [fresh, cache] : {std::pair{new_keys, attention.keys}, {new_values, attention.values}}) {
      require_float_rows(fresh);
      require(fresh.dtype == cache.dtype &&
                  fresh.sizes == std::vector{shape[0], positions.sizes[0], cache.sizes[2], cache.width()},
              "attention: the new keys and values do not fit the cache");
    }
  }
  std::vector<Sequence> sequences;
  for (int64_t batch = 0; batch < shape[0]; ++batch)
    sequences.push_back({batch, 0, shape[1], 0, length, 0, 0});

  return [=](Team& team) {
    if (positions) {
      for (int64_t token = 0; token < positions.sizes[0]; ++token) {
        require_index(positions.integer(token), 0, length, "cache position");
      }
      write(new_keys, attention.keys, positions, team);
      write(new_values, attention.values, positions, team);
      team.barrier();
    }
    attend(attention, sequences, team);
  };
}

}  // namespace ascend
