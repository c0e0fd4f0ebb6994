// One thread's attention for one item, a tile of keys at a time. attend.cpp alone includes this.
#pragma once

#include <cmath>
#include <numeric>

#include "attend.h"
#include "panel_softmax.h"

namespace ascend {
namespace {

constexpr int64_t kKeysPerTile = 96, kScoreStride = kKeysPerTile + 16, kRowsPerItem = 64;
constexpr int64_t kFewestPanelRows = 2 * kLanes;
static_assert(kKeysPerTile % kColumnGrain == 0 && kColumnGrain % kPanelColumns == 0 &&
              kKeysPerTile % kLanes == 0);

// As in ascend_compile/ops/dense_attention.py.
constexpr float kAbsorbingBias = 256;

using Scores = float[kScoreStride];

// A unit of work: some queries of one sequence, with all the query heads of one KV head.
struct Item {
  const Sequence* sequence;
  int64_t kv_head;
  Range queries, keys;
};

constexpr int64_t queries_per_item(int64_t group) { return std::max<int64_t>(1, kRowsPerItem / group); }

// The running softmax of one row; its weighted sum of values follows it in memory.
struct alignas(64) Running {
  float largest, total;
  float* sums() { return reinterpret_cast<float*>(this + 1); }
};

template <typename T>
class Worker {
 public:
  // A worker skips the keys that no query of an item sees; a `thorough` one, only those that no query of the
  // whole sequence sees.
  Worker(const Attention& attention, bool thorough)
      : a_(attention),
        thorough_(thorough),
        group_(a_.query.sizes[2] / a_.keys.sizes[2]),
        depth_(a_.query.width()),
        rotary_depth_(a_.rotary_query ? a_.rotary_query.width() : 0),
        vectors_(Step<T>::packed_vectors(depth_)),
        rotary_vectors_(Step<T>::packed_vectors(rotary_depth_)),
        width_(a_.values.width()),
        row_floats_(sizeof(Running) / sizeof(float) + round_up(width_, 16)) {}

  int64_t queries_per_item() const { return ascend::queries_per_item(group_); }
  bool stayed_finite() const { return sum(zero_if_finite_) == 0; }
  int64_t state_floats(int64_t queries) const { return queries * group_ * row_floats_; }

  // `following` is the item that this worker takes next, if any.
  void accumulate(const Item& item, const Item* following, float* state) {
    const bool in_panels = row_count(item) >= kFewestPanelRows && depth_ > 0 && !rotary_depth_;
    in_panels ? accumulate_panels(item, following, state) : accumulate_tiles(item, following, state);
  }

  // Merges the states that `parts` key ranges left, `stride` floats apart, and writes the rows out.
  void finish(const Item& item, float* state, int64_t parts, int64_t stride) {
    for (int64_t row = 0; row < row_count(item); ++row) {
      Running& merged = running(state, row);
      for (int64_t part = 1; part < parts; ++part) {
        Running& other = running(state + part * stride, row);
        raise_largest(merged, other.largest);
        // A weight of 0 still passes on a NaN among the part's values.
        const float weight = other.total == 0 ? 0 : std::exp(other.largest - merged.largest);
        merged.total += weight * other.total;
        for (int64_t i = 0; i < width_; ++i) merged.sums()[i] += weight * other.sums()[i];
      }
      const int64_t head = head_of(item, row);
      if (a_.sinks) merged.total += std::exp(read_float(a_.sinks.dtype, a_.sinks.at(head)) - merged.largest);
      // A row whose keys are all hidden gives zeros in torch's SDPA, and 0 / 0 in a plain softmax.
      const bool gives_zeros = merged.total == 0 && !(a_.plain_softmax && item.sequence->key_count > 0) &&
                               !hides_scores_that_are_not_finite(item, row);
      const float total = gives_zeros ? 1 : merged.total;
      Vec zero_if_finite{};
      for (int64_t i = 0; i < width_; i += kLanes) {
        zero_if_finite += load(merged.sums() + i) * 0.f;
        store(merged.sums() + i, load(merged.sums() + i) / total);
      }
      zero_if_finite_ += zero_if_finite;
      const int64_t token = item.sequence->first_query + query_of(item, row);
      narrow(merged.sums(), width_, a_.out.dtype, a_.out.at(item.sequence->batch, token, head));
      if (a_.log_sums) {
        *reinterpret_cast<float*>(a_.log_sums.at(item.sequence->batch, token, head)) =
            merged.largest + std::log(merged.total);
      }
    }
  }

 private:
  struct Tile {
    int64_t count = 0, positions[kKeysPerTile];
    const T *keys[kKeysPerTile], *rotary_keys[kKeysPerTile] = {}, *values[kKeysPerTile];
    bool masked = false;

    int64_t keep(const uint8_t* seen, int64_t listed) {
      int64_t kept = 0;
      for (int64_t i = 0; i < listed; kept += seen[i++] != 0) {
        positions[kept] = positions[i], keys[kept] = keys[i], rotary_keys[kept] = rotary_keys[i],
        values[kept] = values[i];
      }
      return kept;
    }
  };

  int64_t row_count(const Item& item) const { return (item.queries.end - item.queries.begin) * group_; }
  int64_t query_of(const Item& item, int64_t row) const { return item.queries.begin + row / group_; }
  int64_t head_of(const Item& item, int64_t row) const { return item.kv_head * group_ + row % group_; }
  Running& running(float* state, int64_t row) const {
    return *reinterpret_cast<Running*>(state + row * row_floats_);
  }

  const T* row_of(const Tensor& query, const Item& item, int64_t row) const {
    const int64_t token = item.sequence->first_query + query_of(item, row);
    return reinterpret_cast<const T*>(query.at(item.sequence->batch, token, head_of(item, row)));
  }

  // While `visit` works on one tile of keys, the next is on its way from memory.
  template <typename Visit>
  ASCEND_INLINE void for_each_tile(const Item& item, const Item* following, Visit&& visit) {
    if (gathered_ != &item) gather(item, item.keys.begin), prefetch_more(kKeysPerTile);
    while (gathered_ == &item && coming_->count > 0) {
      std::swap(tile_, coming_);
      gather(item, next_key_);
      if (coming_->count == 0 && following) gather(*following, following->keys.begin);
      visit();
      prefetch_more(kKeysPerTile);
    }
  }

  void accumulate_tiles(const Item& item, const Item* following, float* state) {
    const int64_t rows = row_count(item);
    const Vec* packed = pack_tiles(item);
    std::fill_n(state, rows * row_floats_, 0.f);
    for (int64_t row = 0; row < rows; ++row) running(state, row).largest = -kInfinity;
    for_each_tile(item, following, [&] {
      for (int64_t top = 0; top < rows; top += kTileRows) {
        with_tile_rows(rows - top, [&](auto tile_rows) {
          score<tile_rows>(packed + top * vectors_);
          if (rotary_depth_)
            add_rotary_scores<tile_rows>(packed + round_up(rows, kTileRows) * vectors_ +
                                         top * rotary_vectors_);
          for (int row = 0; row < tile_rows; ++row) {
            prefetch_more(4);
            adjust(item, top + row, scores_[row]);
            weigh(scores_[row], running(state, top + row));
          }
          add_values<tile_rows>(scores_, tile_->values, state + top * row_floats_);
        });
      }
    });
  }

  void accumulate_panels(const Item& item, const Item* following, float* state) {
    const int64_t rows = row_count(item), panels = ceil_div(rows, kLanes);
    const Vec* packed = pack_panels(item);
    PanelSoftmax softmax(panels, width_, kKeysPerTile, softmax_memory_);
    for_each_tile(item, following, [&] {
      Vec* scores = multiply_panels(packed, panels);
      const bool only_scaled = is_only_scaled(item);
      for (int64_t panel = 0; panel < panels; ++panel) {
        prefetch_more(kKeysPerTile / panels);
        if (!only_scaled) adjust_panel(item, panel * kLanes, scores + panel * kKeysPerTile);
        softmax.weigh(panel, scores + panel * kKeysPerTile, tile_->count, only_scaled ? a_.scale : 1);
      }
      softmax.add_values(scores, widen_values(), round_up(width_, kLanes), tile_->count);
    });
    for (int64_t row = 0; row < rows; ++row) running(state, row) = {softmax.largest(row), softmax.total(row)};
    softmax.unpack_sums(rows, running(state, 0).sums(), row_floats_);
  }

  // Whether every query of the item sees every key of the tile, with no bias or cap.
  bool is_only_scaled(const Item& item) const {
    const Range first = visible_keys(a_, *item.sequence, {item.queries.begin, item.queries.begin + 1});
    const Range last = visible_keys(a_, *item.sequence, {item.queries.end - 1, item.queries.end});
    return !tile_->masked && !(a_.softcap > 0) && !a_.alibi_slopes && tile_->positions[0] >= last.begin &&
           tile_->positions[tile_->count - 1] < first.end;
  }

  // Masks lie by rows, so the panel is turned into rows and back.
  void adjust_panel(const Item& item, int64_t top, Vec* panel) {
    unpack_panel(panel, tile_->count, scores_[0], kScoreStride);
    for (int64_t row = top; row < std::min(top + kLanes, row_count(item)); ++row)
      adjust(item, row, scores_[row - top]);
    for (int64_t key = 0; key < tile_->count; key += kLanes) {
      Vec square[kLanes];
      for (int row = 0; row < kLanes; ++row) square[row] = load(scores_[row] + key);
      transpose(square, panel + key);
    }
  }

  // The queries' tiles, and then those of their rotary channels.
  Vec* pack_tiles(const Item& item) const {
    const int64_t rows = row_count(item), padded = round_up(rows, kTileRows);
    Vec* packed = packed_memory_.get<Vec>(padded * (vectors_ + rotary_vectors_));
    for (int64_t row = 0; row < rows; ++row) {
      pack_row(row_of(a_.query, item, row), depth_, row, packed);
      if (rotary_depth_)
        pack_row(row_of(a_.rotary_query, item, row), rotary_depth_, row, packed + padded * vectors_);
    }
    return packed;
  }

  Vec* pack_panels(const Item& item) const {
    return ascend::pack_panels<T>(row_count(item), depth_, packed_memory_,
                                  [&](int64_t row) { return row_of(a_.query, item, row); });
  }

  // For each panel, one vector of scores for each key.
  Vec* multiply_panels(const Vec* panels, int64_t count) {
    Vec* products = products_memory_.get<Vec>(count * kKeysPerTile);
    PanelColumns<T> keys;
    for (int64_t key = 0; key < tile_->count; key += kPanelColumns) {
      for (int64_t at = 0; at < depth_; at += keys.kValues) {
        keys.read(tile_->keys + key, depth_, at);
        keys.multiply(panels, count, products + key, kKeysPerTile, nullptr);
      }
    }
    return products;
  }

  // Many rows read them, so a copy in which they lie together pays.
  const float* widen_values() {
    const int64_t stride = round_up(width_, kLanes);
    float* values = values_memory_.get<float>(kKeysPerTile * stride + kPanelColumns);
    for (int64_t key = 0; key < tile_->count; ++key)
      widen(a_.query.dtype, reinterpret_cast<const char*>(tile_->values[key]), width_, values + key * stride);
    return values;
  }

  float bias_at(const char* mask) const {
    if (a_.mask.dtype == DType::kBool) return *mask ? 0 : -kInfinity;
    return read_float(a_.mask.dtype, mask);
  }

  const char* mask_row(const Item& item, int64_t row) const {
    return a_.mask.at(item.sequence->batch, query_of(item, row), head_of(item, row));
  }

  // A query that is not finite spoils its score with any key, also one that was not read, and adding -inf to
  // that score gives NaN.
  bool hides_scores_that_are_not_finite(const Item& item, int64_t row) const {
    // torch adds a causal mask only where keys and values differ in width. Otherwise it replaces the scores.
    const bool adds_causal_mask = a_.causal && depth_ + rotary_depth_ != width_;
    if (!a_.mask && !adds_causal_mask) return false;
    const auto is_finite = [&](const Tensor& query, int64_t depth) {
      const T* values = row_of(query, item, row);
      return std::all_of(values, values + depth, [](T value) { return std::isfinite(float(value)); });
    };
    if (is_finite(a_.query, depth_) && (!rotary_depth_ || is_finite(a_.rotary_query, rotary_depth_)))
      return false;
    if (!a_.mask) return item.sequence->first_position + query_of(item, row) + 1 < item.sequence->key_count;
    for (int64_t key = 0; key < item.sequence->key_count; ++key) {
      if (bias_at(mask_row(item, row) + key * a_.mask.strides[3]) == -kInfinity) return true;
    }
    return false;
  }

  static ASCEND_INLINE void prefetch_row(const T* row, int64_t width) {
    for (size_t byte = 0; byte < width * sizeof(T); byte += 64)
      prefetch(reinterpret_cast<const char*>(row) + byte);
  }

  // Memory is quickest when it is asked for keys and values together, and at an even pace.
  ASCEND_INLINE void prefetch_more(int64_t count) {
    const int64_t end = std::min(coming_->count, prefetched_ + count);
    for (int64_t key = prefetched_; key < end; ++key)
      prefetch_row(coming_->keys[key], depth_), prefetch_row(coming_->values[key], width_);
    prefetched_ = end;
  }

  // Marks the keys that any row sees. Says whether the mask also changes any score.
  bool read_mask(Item item, Range keys, uint8_t* __restrict seen) const {
    if (thorough_) item.queries = {0, item.sequence->query_count};
    const int64_t count = keys.end - keys.begin, stride = a_.mask.strides[3];
    uint8_t plain = 1;
    std::fill_n(seen, count, 0);
    for (int64_t row = 0; row < row_count(item); row += a_.mask.strides[2] == 0 ? group_ : 1) {
      const char* mask = mask_row(item, row) + keys.begin * stride;
      if (has_byte_mask()) {
        for (int64_t key = 0; key < count; ++key) seen[key] |= mask[key], plain &= mask[key];
        continue;
      }
      for (int64_t key = 0; key < count; ++key) {
        const float bias = bias_at(mask + key * stride);
        seen[key] |= bias != -kInfinity, plain &= bias == 0;
      }
    }
    return !plain;
  }

  bool has_byte_mask() const { return a_.mask.dtype == DType::kBool && a_.mask.strides[3] == 1; }

  // Collects the first tile from `key` on that has a key. Keys that no row sees are never read: they may hold
  // NaN.
  void gather(const Item& item, int64_t key) {
    Tile& tile = *coming_;
    const Sequence& sequence = *item.sequence;
    const int64_t block_size = a_.keys.sizes[1], key_stride = a_.keys.strides[1],
                  value_stride = a_.values.strides[1];
    int64_t count = 0;
    while (count == 0 && key < item.keys.end) {
      const int64_t first = key, end = std::min(item.keys.end, first + kKeysPerTile);
      uint8_t seen[kKeysPerTile];
      tile.masked = a_.mask && read_mask(item, {first, end}, seen);
      while (key < end) {
        const int64_t position = a_.topk_indices ? a_.topk_indices.integer(sequence.first_query, key) : key;
        const int64_t block =
            a_.block_table ? a_.block_table.integer(sequence.index, position / block_size) : sequence.batch;
        const int64_t slot = a_.block_table ? position % block_size : sequence.first_key + key;
        const int64_t run = a_.topk_indices ? 1 : std::min(end - key, block_size - slot);
        const auto list = [&](const T** __restrict rows, const char* row, int64_t stride) {
          for (int64_t i = 0; i < run; ++i)
            rows[key - first + i] = reinterpret_cast<const T*>(row + i * stride);
        };
        list(tile.keys, a_.keys.at(block, slot, item.kv_head), key_stride);
        list(tile.values, a_.values.at(block, slot, item.kv_head), value_stride);
        if (rotary_depth_)
          list(tile.rotary_keys, a_.rotary_keys.at(block, slot, item.kv_head), a_.rotary_keys.strides[1]);
        for (int64_t i = 0; a_.byte_values && i < run; ++i)
          dequantize(tile, key - first + i, block, slot + i, item.kv_head);
        key += run;
      }
      count = end - first;
      std::iota(tile.positions, tile.positions + count, first);
      if (tile.masked) count = tile.keep(seen, count);
    }
    tile.count = count;
    for (const T** rows : {tile.keys, tile.rotary_keys}) {
      if (count > 0) std::fill(rows + count, rows + round_up(count, kColumnGrain), rows[0]);
    }
    gathered_ = &item, next_key_ = key, prefetched_ = 0;
  }

  // Points a tile's key and value, which are bytes in the cache, at copies in the query's dtype.
  void dequantize(Tile& tile, int64_t index, int64_t block, int64_t slot, int64_t kv_head) const {
    T* copy = dequantized_memory_[&tile - tiles_].template get<T>(kKeysPerTile * (depth_ + width_)) +
              index * (depth_ + width_);
    const auto widened = [&](const T* row, int64_t count, const Tensor& scales) {
      const float scale = read_as<float>(scales.at(block, slot, kv_head));
      const auto* values = reinterpret_cast<const float*>(a_.byte_values.data);
      for (int64_t i = 0; i < count; ++i) copy[i] = values[reinterpret_cast<const uint8_t*>(row)[i]] * scale;
      return std::exchange(copy, copy + count);
    };
    tile.keys[index] = widened(tile.keys[index], depth_, a_.key_scales);
    tile.values[index] = widened(tile.values[index], width_, a_.value_scales);
  }

  template <int kRows>
  __attribute__((noinline)) void score(const Vec* queries) {
    for (int64_t key = 0; key < tile_->count; key += tile_columns(kRows)) {
      prefetch_more(2);
      dot_tile<T, kRows, false>(queries, tile_->keys + key, depth_, scores_[0] + key, kScoreStride, 0);
    }
  }

  template <int kRows>
  void add_rotary_scores(const Vec* tile) {
    float products[kRows][4];
    for (int64_t key = 0; key < tile_->count; key += tile_columns(kRows)) {
      dot_tile<T, kRows, false>(tile, tile_->rotary_keys + key, rotary_depth_, products[0], 4, 0);
      for (int row = 0; row < kRows; ++row) {
        for (int column = 0; column < tile_columns(kRows); ++column)
          scores_[row][key + column] += products[row][column];
      }
    }
  }

  void raise_largest(Running& state, float largest) const {
    if (!(largest > state.largest)) return;
    const float shrink = std::exp(state.largest - largest);
    for (int64_t i = 0; i < width_; i += kLanes) store(state.sums() + i, load(state.sums() + i) * shrink);
    state.total *= shrink;
    state.largest = largest;
  }

  bool has_adjacent_keys() const {
    return tile_->positions[tile_->count - 1] - tile_->positions[0] < tile_->count;
  }

  // masked_fill replaces a hidden score. SDPA adds -inf to it, which leaves a NaN.
  void hide_scores(const char* mask, float* __restrict scores) const {
    const int64_t count = tile_->count, *positions = tile_->positions;
    char gathered[kKeysPerTile];
    const char* seen = gathered;
    if (has_byte_mask() && has_adjacent_keys()) {
      seen = mask + positions[0];
    } else {
      for (int64_t i = 0; i < count; ++i) gathered[i] = mask[positions[i] * a_.mask.strides[3]];
    }
    if (a_.plain_softmax) {
      for (int64_t i = 0; i < count; ++i) scores[i] = seen[i] ? scores[i] : -kInfinity;
    } else {
      for (int64_t i = 0; i < count; ++i) scores[i] += seen[i] ? 0 : -kInfinity;
    }
  }

  void add_biases(const char* mask, float* __restrict scores) const {
    const int64_t count = tile_->count, *positions = tile_->positions, stride = a_.mask.strides[3];
    alignas(64) float biases[kKeysPerTile];
    if (stride == size_of(a_.mask.dtype) && has_adjacent_keys()) {
      widen(a_.mask.dtype, mask + positions[0] * stride, count, biases);
    } else {
      for (int64_t i = 0; i < count; ++i) biases[i] = read_float(a_.mask.dtype, mask + positions[i] * stride);
      std::fill(biases + count, biases + round_up(count, kLanes), 0.f);
    }
    with_float_type(a_.plain_softmax ? a_.mask.dtype : DType::kFloat, [&](auto type) {
      for (int64_t i = 0; i < count; i += kLanes) {
        const Vec bias = load(biases + i), biased = load(scores + i) + bias, size = bias < 0 ? -bias : bias;
        store(scores + i, biased);
        if (!(largest_of(size) > kAbsorbingBias)) continue;
        decltype(type) rounded[kLanes];
        store(rounded, biased);
        store(scores + i, size > kAbsorbingBias ? load(rounded) : biased);
      }
    });
  }

  // Turns a row's dot products into scores.
  void adjust(const Item& item, int64_t row, float* scores) const {
    const int64_t padded = round_up(tile_->count, kLanes), query = query_of(item, row);
    for (int64_t i = 0; i < padded; i += kLanes) store(scores + i, load(scores + i) * a_.scale);
    if (a_.softcap > 0) {
      for (int64_t i = 0; i < padded; i += kLanes)
        store(scores + i, a_.softcap * tanh(load(scores + i) / a_.softcap));
    }
    if (a_.alibi_slopes) {
      const float slope = read_float(a_.alibi_slopes.dtype, a_.alibi_slopes.at(head_of(item, row)));
      const int64_t position = item.sequence->first_position + query;
      for (int64_t i = 0; i < tile_->count; ++i)
        scores[i] -= slope * std::abs(position - tile_->positions[i]);
    }
    if (tile_->masked) {
      const char* mask = mask_row(item, row);
      a_.mask.dtype == DType::kBool ? hide_scores(mask, scores) : add_biases(mask, scores);
    }
    const Range visible = visible_keys(a_, *item.sequence, {query, query + 1});
    for (int64_t i = 0; i < tile_->count && tile_->positions[i] < visible.begin; ++i) scores[i] = -kInfinity;
    for (int64_t i = tile_->count - 1; i >= 0 && tile_->positions[i] >= visible.end; --i)
      scores[i] = -kInfinity;
    std::fill(scores + tile_->count, scores + padded, -kInfinity);
  }

  // Turns a row's scores into softmax weights.
  void weigh(float* scores, Running& state) const {
    const int64_t padded = round_up(tile_->count, kLanes);
    Vec largest = splat(-kInfinity), total{};
    for (int64_t i = 0; i < padded; i += kLanes)
      largest = load(scores + i) > largest ? load(scores + i) : largest;
    raise_largest(state, largest_of(largest));
    const float shift = state.largest == -kInfinity ? 0 : state.largest;
    for (int64_t i = 0; i < padded; i += kLanes) {
      const Vec weights = exp(load(scores + i) - shift);
      store(scores + i, weights);
      total += weights;
    }
    state.total += sum(total);
  }

  template <int kRows, int kVectors>
  ASCEND_INLINE void add_channels(const Scores* weights, const T* const* values, float* state,
                                  int64_t first) {
    Vec sums[kRows][kVectors] = {};
    for (int64_t key = 0; key < tile_->count; ++key) {
      if (key % 2 == 0 && prefetched_ < coming_->count) prefetch_more(1);
#pragma GCC unroll 4
      for (int part = 0; part < kVectors; ++part) {
        const Vec value = load(values[key] + first + part * kLanes);
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) sums[row][part] += weights[row][key] * value;
      }
    }
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (int part = 0; part < kVectors; ++part) {
        float* target = running(state, row).sums() + first + part * kLanes;
        store(target, load(target) + sums[row][part]);
      }
    }
  }

  template <int kRows>
  __attribute__((noinline)) void add_values(const Scores* weights, const T* const* values, float* state) {
    constexpr int kVectors = kRows <= 2 || kRegisters == 32 ? 4 : 2;
    int64_t first = 0;
    for (; first + kVectors * kLanes <= width_; first += kVectors * kLanes)
      add_channels<kRows, kVectors>(weights, values, state, first);
    for (; first + kLanes <= width_; first += kLanes) add_channels<kRows, 1>(weights, values, state, first);
    for (int row = 0; row < kRows; ++row) {
      for (int64_t channel = first; channel < width_; ++channel) {
        float total = 0;
        for (int64_t key = 0; key < tile_->count; ++key)
          total += weights[row][key] * float(values[key][channel]);
        running(state, row).sums()[channel] += total;
      }
    }
  }

  const Attention& a_;
  const bool thorough_;
  Vec zero_if_finite_{};
  const int64_t group_, depth_, rotary_depth_, vectors_, rotary_vectors_, width_, row_floats_;
  Tile tiles_[2], *tile_ = &tiles_[0], *coming_ = &tiles_[1];
  const Item* gathered_ = nullptr;  // whose keys the coming tile has
  int64_t next_key_ = 0, prefetched_ = 0;
  alignas(64) Scores scores_[kLanes] = {};
  static inline thread_local Scratch packed_memory_, products_memory_, values_memory_, softmax_memory_,
      dequantized_memory_[2];
};

}  // namespace
}  // namespace ascend
