// Softmax attention over a batch of sequences, shared by the dense and the paged kernels.
#pragma once

#include "kernel.h"

namespace ascend {

struct Attention {
  // [batch, token, head, channel]. In a paged cache, the first two are [block, slot in the block].
  Tensor out, query, keys, values;
  Tensor mask;                       // [batch, query, head, key]: true or 0 where a key is seen
  Tensor block_table;                // [sequence, block]
  Tensor sinks;                      // [head]: a logit that takes weight and has no value
  Tensor rotary_query, rotary_keys;  // more channels of each, which MLA keeps apart
  Tensor log_sums;      // [batch, token, head]: the log of each softmax's denominator, to merge parts by
  Tensor alibi_slopes;  // [head]: a score falls by this much for each position that its key lies back
  Tensor topk_indices;  // [token, choice]: the only positions that a token sees, followed by -1
  // In a cache of bytes, a value is `byte_values[byte]` times its scale, which is [block, slot, head].
  Tensor byte_values, key_scales, value_scales;
  float scale = 1;
  bool causal = false;
  int64_t window = 0;  // a query sees keys fewer than this many positions away; 0 is no limit
  int64_t chunk = 0;   // a query sees only its own run of this many positions; 0 is no limit
  float softcap = 0;
  bool plain_softmax = false;  // see `attention` in ascend_compile/ops/dense_attention.py

  // From the operands that the dense and the paged kernel both have.
  static Attention of(const Arguments& arguments);
  void check() const;
};

struct Sequence {
  int64_t batch, first_query, query_count;
  int64_t first_position;  // of the first query, among the keys
  int64_t key_count;
  int64_t index;      // its row of the block table
  int64_t first_key;  // without a block table: where its keys start in its batch entry
};

// The keys that any of the queries [begin, end) of a sequence may see.
Range visible_keys(const Attention& attention, const Sequence& sequence, Range queries);

// Every thread of the team must call this, with the same sequences.
void attend(const Attention& attention, const std::vector<Sequence>& sequences, Team& team);

}  // namespace ascend
