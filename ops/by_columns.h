// The matmul's inner loops for a weight that has a contiguous run of outputs for each input channel, as
// GPT-2's have. Each lane holds an output of its own, so nothing is summed across lanes.
#pragma once

#include "dot.h"

namespace ascend {

// sums[row, :width] = factors[row, :depth] @ weight[:depth, :width]
template <typename T>
struct ByColumns {
  static constexpr int kTallestTile = kRegisters == 32 ? 12 : 6, kStreams = 8;
  static constexpr int64_t kMostStreamedRows = 4, kStrip = 2 * kLanes, kPackedDepth = 256;

  // So many sums stay in the core's own cache.
  static int64_t block_width(int64_t rows) { return rows <= kMostStreamedRows ? 2048 : 128; }

  const float* factors;
  int64_t rows, factors_stride, depth;
  const char* weight;
  int64_t weight_stride, width;
  float* sums;
  int64_t sums_stride;

  void multiply() const {
    for (int64_t row = 0; row < rows; ++row)
      std::fill_n(sums + row * sums_stride, round_up(width, kStrip), 0.f);
    if (rows > kMostStreamedRows) return multiply_packed();
    with_tile_rows<kMostStreamedRows>(rows, [&](auto tile_rows) {
      int64_t k = 0;
      for (; k + kStreams <= depth; k += kStreams) stream<tile_rows, kStreams>(k);
      for (; k < depth; ++k) stream<tile_rows, 1>(k);
    });
  }

 private:
  const T* run(int64_t k) const { return reinterpret_cast<const T*>(weight + k * weight_stride); }

  ASCEND_INLINE Vec vector(int64_t k, int64_t column) const {
    if (column + kLanes <= width) return load(run(k) + column);
    Vec tail{};
    for (int64_t lane = 0; column + lane < width; ++lane) tail[lane] = run(k)[column + lane];
    return tail;
  }

  // With few rows, memory is the limit, so each run is read once and from end to end.
  template <int kRows, int kRuns>
  void stream(int64_t k) const {
    for (int64_t column = 0; column < width; column += kLanes) {
      Vec totals[kRows];
      for (int row = 0; row < kRows; ++row) totals[row] = load(sums + row * sums_stride + column);
#pragma GCC unroll 8
      for (int step = 0; step < kRuns; ++step) {
        if (column * sizeof(T) % 64 == 0) prefetch(run(k + step + kRuns) + column);
        const Vec values = vector(k + step, column);
        for (int row = 0; row < kRows; ++row)
          totals[row] += factors[row * factors_stride + k + step] * values;
      }
      for (int row = 0; row < kRows; ++row) store(sums + row * sums_stride + column, totals[row]);
    }
  }

  void multiply_packed() const {
    static thread_local Scratch scratch;
    const int64_t strips = ceil_div(width, kStrip);
    Vec* packed = scratch.get<Vec>(strips * kPackedDepth * 2);
    for (int64_t first = 0; first < depth; first += kPackedDepth) {
      const int64_t count = std::min(kPackedDepth, depth - first);
      for (int64_t k = 0; k < count; ++k) {
        for (int64_t part = 0; part < 2 * strips; ++part) {
          prefetch(run(first + k + 4) + part * kLanes);
          packed[(part / 2 * kPackedDepth + k) * 2 + part % 2] = vector(first + k, part * kLanes);
        }
      }
      for (int64_t strip = 0; strip < strips; ++strip) {
        for (int64_t top = 0; top < rows; top += kTallestTile) {
          with_tile_rows<kTallestTile>(rows - top, [&](auto tile_rows) {
            add_tile<tile_rows>(factors + top * factors_stride + first, packed + strip * kPackedDepth * 2,
                                count, sums + top * sums_stride + strip * kStrip);
          });
        }
      }
    }
  }

  template <int kRows>
  __attribute__((noinline)) void add_tile(const float* x, const Vec* strip, int64_t count,
                                          float* target) const {
    Vec totals[kRows][2] = {};
    const int64_t stride = factors_stride;
    for (int64_t k = 0; k < count; ++k) {
      const Vec low = strip[2 * k], high = strip[2 * k + 1];
#pragma GCC unroll 12
      for (int row = 0; row < kRows; ++row) {
        const Vec factor = splat(x[row * stride + k]);
        totals[row][0] += factor * low, totals[row][1] += factor * high;
      }
    }
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      float* sum = target + row * sums_stride;
      store(sum, load(sum) + totals[row][0]), store(sum + kLanes, load(sum + kLanes) + totals[row][1]);
    }
  }
};

}  // namespace ascend
