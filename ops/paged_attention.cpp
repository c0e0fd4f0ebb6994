// The write to a paged KV cache, and attention over one. All metadata is read from memory at each run,
// and checked before anything is written.
#include <cmath>
#include <cstring>

#include "attend.h"

namespace ascend {
namespace {

struct CacheWrite {
  Tensor key_cache, value_cache;      // [block, slot in the block, head, channel]
  Tensor keys, values, slot_mapping;  // [token, head, channel] and [token]

  void check() const {
    require(slot_mapping.holds_integers(1), "kv_write: the slots must be a vector of integers");
    for (const auto& [fresh, cache] : {std::pair{keys, key_cache}, {values, value_cache}}) {
      require(fresh.holds_rows() && cache.holds_rows(), "kv_write: expected contiguous rows");
      require(
          cache.rank() == 4 && cache.sizes[0] == key_cache.sizes[0] && cache.sizes[1] == key_cache.sizes[1],
          "kv_write: the caches differ in shape");
      require(fresh.dtype == cache.dtype &&
                  fresh.sizes == std::vector{slot_mapping.sizes[0], cache.sizes[2], cache.width()},
              "kv_write: the new keys and values do not fit the cache");
    }
  }

  void run(Team& team) const {
    const int64_t block_size = key_cache.sizes[1], tokens = slot_mapping.sizes[0];
    for (int64_t token = 0; token < tokens; ++token) {
      require_index(slot_mapping.integer(token), -1, key_cache.sizes[0] * block_size, "slot");
    }
    const Range share = team.share(tokens);
    for (int64_t token = share.begin; token < share.end; ++token) {
      const int64_t slot = slot_mapping.integer(token);
      if (slot < 0) continue;
      for (const auto& [fresh, cache] : {std::pair{&keys, &key_cache}, {&values, &value_cache}}) {
        for (int64_t head = 0; head < fresh->sizes[1]; ++head) {
          std::memcpy(cache->at(slot / block_size, slot % block_size, head), fresh->at(token, head),
                      fresh->width() * size_of(fresh->dtype));
        }
      }
    }
  }
};

// In sparse attention each token has keys of its own, so it is a sequence of its own.
Sequence chosen_keys(const Attention& attention, int64_t token, int64_t request, int64_t length) {
  int64_t count = 0;
  for (; count < attention.topk_indices.width() && attention.topk_indices.integer(token, count) >= 0;
       ++count) {
    const int64_t position = attention.topk_indices.integer(token, count);
    require_index(position, 0, length, "chosen position");
    require_index(attention.block_table.integer(request, position / attention.keys.sizes[1]), 0,
                  attention.keys.sizes[0], "block id");
  }
  return {0, token, 1, count - 1, count, request, 0};
}

void read_sequences(const Attention& attention, const Tensor& lengths, const Tensor& query_starts,
                    std::vector<Sequence>& sequences) {
  const Tensor& table = attention.block_table;
  const int64_t tokens = attention.query.sizes[1], block_size = attention.keys.sizes[1];
  sequences.clear();
  for (int64_t index = 0; index < lengths.sizes[0]; ++index) {
    const int64_t begin = query_starts.integer(index), end = query_starts.integer(index + 1);
    const int64_t length = lengths.integer(index);
    require_index(begin, 0, tokens + 1, "query offset");
    require_index(end, begin, tokens + 1, "query offset");
    if (length == 0 || begin == end) continue;
    if (!table) {
      sequences.push_back({0, begin, end - begin, 0, end - begin, index, begin});
      continue;
    }
    require_index(length, 0, table.sizes[1] * block_size + 1, "sequence length");
    if (attention.topk_indices) {
      for (int64_t token = begin; token < end; ++token) {
        const Sequence chosen = chosen_keys(attention, token, index, length);
        if (chosen.key_count > 0) sequences.push_back(chosen);
      }
      continue;
    }
    sequences.push_back({0, begin, end - begin, length - (end - begin), length, index, 0});
    const Range keys = visible_keys(attention, sequences.back(), {0, end - begin});
    for (int64_t block = keys.begin / block_size; block < ceil_div(keys.end, block_size); ++block) {
      require_index(table.integer(index, block), 0, attention.keys.sizes[0], "block id");
    }
  }
}

void clear_padding_rows(const Tensor& out, const Tensor& log_sums, const std::vector<Sequence>& sequences) {
  int64_t token = 0;
  const auto zero_until = [&](int64_t end) {
    for (; token < end; ++token) {
      for (int64_t head = 0; head < out.sizes[2]; ++head) {
        std::memset(out.at(0, token, head), 0, out.width() * size_of(out.dtype));
        if (log_sums) *reinterpret_cast<float*>(log_sums.at(0, token, head)) = -INFINITY;
      }
    }
  };
  for (const Sequence& sequence : sequences) {
    zero_until(sequence.first_query);
    token += sequence.query_count;
  }
  zero_until(out.sizes[1]);
}

}  // namespace

ASCEND_KERNEL(kv_write) {
  const CacheWrite write{arguments.tensor("key_cache"), arguments.tensor("value_cache"),
                         arguments.tensor("key"), arguments.tensor("value"),
                         arguments.tensor("slot_mapping")};
  write.check();
  return [write](Team& team) { write.run(team); };
}

ASCEND_KERNEL(paged_attention) {
  Attention attention = Attention::of(arguments);
  attention.block_table = arguments.optional_tensor("block_table");
  attention.sinks = arguments.optional_tensor("sinks");
  attention.log_sums = arguments.optional_tensor("log_sums");
  attention.alibi_slopes = arguments.optional_tensor("alibi_slopes");
  attention.topk_indices = arguments.optional_tensor("topk_indices");
  attention.byte_values = arguments.optional_tensor("byte_values");
  attention.key_scales = arguments.optional_tensor("key_scales");
  attention.value_scales = arguments.optional_tensor("value_scales");
  attention.chunk = arguments.scalar_or("chunk", 0);
  attention.window = arguments.scalar("window");
  attention.softcap = arguments.scalar("softcap");
  const Tensor &lengths = arguments.tensor("lengths"), &query_starts = arguments.tensor("query_starts");
  const CacheWrite write{attention.keys, attention.values, arguments.optional_tensor("key"),
                         arguments.optional_tensor("value"), arguments.optional_tensor("slot_mapping")};
  attention.check();
  require(attention.query.sizes[0] == 1, "paged_attention: the queries must be one run of tokens");
  require(
      lengths.holds_integers(1) && query_starts.holds_integers(1) && query_starts.sizes[0] > lengths.sizes[0],
      "paged_attention: expected a length for each request, and one query offset more");
  if (const Tensor& table = attention.block_table) {
    require(table.holds_integers(2) && table.sizes[0] >= lengths.sizes[0] && attention.keys.sizes[1] > 0,
            "paged_attention: expected a row of the block table for each request");
  } else {
    require(attention.keys.sizes[0] == 1 && attention.keys.sizes[1] == attention.query.sizes[1],
            "paged_attention: without a block table, each query needs its own key");
  }
  if (const Tensor& chosen = attention.topk_indices) {
    require(chosen.holds_integers(2) && chosen.sizes[0] >= attention.query.sizes[1] &&
                attention.block_table && attention.window == 0,
            "paged_attention: sparse attention needs choices for each token, a block table and no window");
  }
  if (write.slot_mapping) write.check();

  return [=](Team& team) {
    static thread_local std::vector<Sequence> sequences;
    read_sequences(attention, lengths, query_starts, sequences);
    if (write.slot_mapping) {
      write.run(team);
      team.barrier();
    }
    if (team.rank == 0) clear_padding_rows(attention.out, attention.log_sums, sequences);
    attend(attention, sequences, team);
  };
}

}  // namespace ascend
