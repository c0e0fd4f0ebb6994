// The running softmax and weighted sums of many query rows, with a row in each lane. Nothing is then summed
// across lanes, and the product with the values is an outer product, as in panel.h.
#pragma once

#include "panel.h"

namespace ascend {

class PanelSoftmax {
 public:
  // Each panel's scores lie `score_stride` vectors after the last one's.
  PanelSoftmax(int64_t panels, int64_t width, int64_t score_stride, Scratch& memory)
      : panels_(panels),
        width_(width),
        score_stride_(score_stride),
        sums_stride_(round_up(round_up(width, kPanelColumns), kLanes)),
        sums_(memory.get<Vec>(panels * (sums_stride_ + 3))),
        totals_(sums_ + panels * sums_stride_),
        shrinks_(totals_ + panels),
        largest_(shrinks_ + panels) {
    std::fill(sums_, largest_, Vec{});
    std::fill_n(largest_, panels, splat(-kInfinity));
  }

  // Turns one panel's scores, a vector for each key, into weights.
  void weigh(int64_t panel, Vec* __restrict scores, int64_t keys, float scale) {
    Vec largest = largest_[panel], total{};
    for (int64_t key = 0; key < keys; ++key) {
      scores[key] *= scale;
      largest = scores[key] > largest ? scores[key] : largest;
    }
    const Vec shift = largest == -kInfinity ? Vec{} : largest;
    for (int64_t key = 0; key < keys; ++key) total += scores[key] = exp(scores[key] - shift);
    shrinks_[panel] = exp(largest_[panel] - shift);
    totals_[panel] = totals_[panel] * shrinks_[panel] + total;
    largest_[panel] = largest;
  }

  // Follows `weigh` for every panel. It reads up to kPanelColumns floats past the end of a key's values.
  void add_values(const Vec* weights, const float* values, int64_t value_stride, int64_t keys) {
    for (int64_t panel = 0; panel < panels_; panel += kPanelsAtOnce) {
      for (int64_t first = 0; first < width_; first += kPanelColumns) {
        with_tile_rows<kPanelsAtOnce>(panels_ - panel, [&](auto some) {
          add_some<some>(panel, first, weights + panel * score_stride_, values + first, value_stride, keys);
        });
      }
    }
  }

  float largest(int64_t row) const { return largest_[row / kLanes][row % kLanes]; }
  float total(int64_t row) const { return totals_[row / kLanes][row % kLanes]; }

  // Writes whole vectors, with zeros after the last channel.
  void unpack_sums(int64_t rows, float* target, int64_t stride) {
    for (int64_t top = 0; top < rows; top += kLanes) {
      Vec* sums = sums_ + top / kLanes * sums_stride_;
      std::fill(sums + width_, sums + sums_stride_, Vec{});
      for (int64_t first = 0; first < width_; first += kLanes) {
        Vec square[kLanes];
        transpose(sums + first, square);
        for (int64_t row = top; row < std::min(rows, top + kLanes); ++row)
          store(target + row * stride + first, square[row - top]);
      }
    }
  }

 private:
  template <int kPanels>
  __attribute__((noinline)) void add_some(int64_t top, int64_t first, const Vec* weights, const float* values,
                                          int64_t value_stride, int64_t keys) {
    Vec products[kPanels][kPanelColumns] = {};
#pragma GCC unroll 2
    for (int64_t key = 0; key < keys; ++key, values += value_stride) {
      Vec rows[kPanels];
#pragma GCC unroll 4
      for (int panel = 0; panel < kPanels; ++panel) rows[panel] = weights[panel * score_stride_ + key];
#pragma GCC unroll 6
      for (int column = 0; column < kPanelColumns; ++column) {
        const Vec value = splat(values[column]);
#pragma GCC unroll 4
        for (int panel = 0; panel < kPanels; ++panel) products[panel][column] += rows[panel] * value;
      }
    }
#pragma GCC unroll 4
    for (int panel = 0; panel < kPanels; ++panel) {
      Vec *const sums = sums_ + (top + panel) * sums_stride_ + first, shrink = shrinks_[top + panel];
#pragma GCC unroll 6
      for (int column = 0; column < kPanelColumns; ++column)
        sums[column] = sums[column] * shrink + products[panel][column];
    }
  }

  const int64_t panels_, width_, score_stride_, sums_stride_;
  Vec *const sums_, *const totals_, *const shrinks_, *const largest_;
};

}  // namespace ascend
