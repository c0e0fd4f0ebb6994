// Matmuls of many rows with a few columns, as sums of outer products. Each lane holds a row of its own, so
// nothing is summed across lanes, and each value that is loaded is used many times.
#pragma once

#include "dot.h"

namespace ascend {

constexpr int kPanelColumns = 6, kPanelsAtOnce = kRegisters == 32 ? 4 : 2;

// An int8 that is multiplied four to a lane. The instruction wants one side unsigned, so the rows are
// raised by 128, and each column takes off again what a row of zeros would give.
struct QuadByte {
  int8_t value;
};

template <>
struct Step<QuadByte> : Step<int8_t> {
  static constexpr int kValues = 4 * kLanes;

  static int64_t packed_vectors(int64_t depth) { return ceil_div(depth, kValues); }
  static ASCEND_INLINE Vec vector(const QuadByte* values, int) { return read_as<Vec>(values); }
  static ASCEND_INLINE Vec raised(Vec rows) { return (Vec)((Bits)rows ^ 0x80808080); }

  static ASCEND_INLINE Vec accumulate(Vec sum, Vec rows, Vec column) {
    return add_quad_dot(sum, (Bits)rows, (Bits)column);
  }
};

template <typename T>
using InPanels = std::conditional_t<kHasQuadDot && std::is_same_v<T, int8_t>, QuadByte, T>;

// A cell is one lane of what Step makes of a row. Both sides of a matmul have their cells in the same order.
template <typename T>
int64_t cell_count(int64_t depth) {
  return Step<T>::packed_vectors(depth) * kLanes;
}

// A panel has kLanes rows, as one vector for each cell. The last is filled up with the last row.
template <typename T, typename RowAt>
Vec* pack_panels(int64_t count, int64_t depth, Scratch& memory, RowAt&& row_at) {
  Vec *const panels = memory.get<Vec>(ceil_div(count, kLanes) * cell_count<T>(depth)), *target = panels;
  for (int64_t top = 0; top < count; top += kLanes) {
    const T* rows[kLanes];
    for (int row = 0; row < kLanes; ++row) rows[row] = row_at(std::min(top + row, count - 1));
    for (int64_t first = 0; first < depth; first += Step<T>::kValues) {
      Vec squares[Step<T>::kVectors * kLanes];
      for (int row = 0; row < kLanes; ++row) read_step(rows[row], depth, first, squares + row, kLanes);
      if constexpr (std::is_same_v<T, QuadByte>) {
        for (Vec& row : squares) row = Step<T>::raised(row);
      }
      for (int part = 0; part < Step<T>::kVectors; ++part, target += kLanes)
        transpose(squares + part * kLanes, target);
    }
  }
  return panels;
}

// The cells of kPanelColumns columns, for some of their values.
template <typename T>
class PanelColumns {
 public:
  static constexpr int64_t kVectors = 256 / kLanes, kValues = kVectors / Step<T>::kVectors * Step<T>::kValues;

  // Takes at most kValues of each column, from `first` on.
  void read(const T* const* columns, int64_t depth, int64_t first) {
    const int64_t end = std::min(depth, first + kValues);
    all_cells_ = cell_count<T>(depth), first_cell_ = cell_count<T>(first),
    vectors_ = Step<T>::packed_vectors(end - first);
    // Whole vectors of floats are their own cells, and waiting for them then overlaps with the arithmetic.
    const bool in_place = std::is_same_v<T, float> && (end - first) % kLanes == 0;
    for (int column = 0; column < kPanelColumns; ++column) {
      sources_[column] = in_place ? static_cast<const void*>(columns[column] + first) : cells_[column];
      if (in_place) continue;
      Vec *target = cells_[column], excess{};
      for (int64_t at = first; at < end; at += Step<T>::kValues, target += Step<T>::kVectors) {
        read_step(columns[column], depth, at, target, 1);
        if constexpr (kRaised) excess = Step<T>::accumulate(excess, Step<T>::raised(Vec{}), *target);
      }
      excess_[column] = 0;
      for (int lane = 0; kRaised && lane < kLanes; ++lane) excess_[column] += ((Bits)excess)[lane];
    }
  }

  // sums[panel * sums_stride + column] gets each panel's product with each column, or gains it if the
  // columns' earlier values came before. Meanwhile prefetches kValues from each of `coming`.
  void multiply(const Vec* panels, int64_t count, Vec* sums, int64_t sums_stride,
                const T* const* coming) const {
    for (int64_t panel = 0; panel < count; panel += kPanelsAtOnce, coming = nullptr) {
      with_tile_rows<kPanelsAtOnce>(count - panel, [&](auto some) {
        multiply_some<some>(panels + panel * all_cells_ + first_cell_, sums + panel * sums_stride,
                            sums_stride, coming);
      });
    }
  }

 private:
  static constexpr bool kRaised = std::is_same_v<T, QuadByte>;
  // GCC would hold an integer sum that has the type Vec twice, and spill.
  using Sum = std::conditional_t<sizeof(T) == 1, Ints, Vec>;

  // A constant distance between the columns is quicker than a pointer to each.
  const float* cells_of(int column) const {
    return static_cast<const float*>(std::is_same_v<T, float> ? sources_[column] : cells_[column]);
  }

  template <int kPanels>
  __attribute__((noinline)) void multiply_some(const Vec* panels, Vec* sums, int64_t sums_stride,
                                               const T* const* coming) const {
    Sum totals[kPanels][kPanelColumns] = {};
    int64_t cell = 0;
    for (int64_t vector = 0; vector < vectors_; ++vector) {
      if (coming && vector % (64 * kVectors / (kValues * sizeof(T))) == 0) {
        for (int column = 0; column < kPanelColumns; ++column)
          prefetch(coming[column] + vector * kValues / kVectors);
      }
#pragma GCC unroll 2
      for (int lane = 0; lane < kLanes; ++lane, ++panels, ++cell) {
        Vec rows[kPanels];
#pragma GCC unroll 4
        for (int panel = 0; panel < kPanels; ++panel) rows[panel] = panels[panel * all_cells_];
#pragma GCC unroll 6
        for (int column = 0; column < kPanelColumns; ++column) {
          const Vec factor = (Vec)(read_as<uint32_t>(cells_of(column) + cell) + Bits{});
#pragma GCC unroll 4
          for (int panel = 0; panel < kPanels; ++panel)
            totals[panel][column] = (Sum)Step<T>::accumulate((Vec)totals[panel][column], rows[panel], factor);
        }
      }
    }
#pragma GCC unroll 4
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma GCC unroll 6
      for (int column = 0; column < kPanelColumns; ++column) {
        Vec& sum = sums[panel * sums_stride + column];
        const Vec total = (Vec)((Bits)totals[panel][column] - (kRaised ? excess_[column] : 0));
        sum = Step<T>::as_floats(total) + (first_cell_ ? sum : Vec{});
      }
    }
  }

  Vec cells_[kPanelColumns][kVectors + 1];  // one more, so that the columns lie in different cache sets
  const void* sources_[kPanelColumns];
  uint32_t excess_[kPanelColumns];
  int64_t all_cells_ = 0, first_cell_ = 0, vectors_ = 0;
};

// Turns a panel's sums, one vector for each column, into kLanes rows of floats.
inline void unpack_panel(const Vec* sums, int64_t columns, float* rows, int64_t stride) {
  for (int64_t first = 0; first < columns; first += kLanes) {
    Vec square[kLanes];
    transpose(sums + first, square);
    for (int row = 0; row < kLanes; ++row) store(rows + row * stride + first, square[row]);
  }
}

}  // namespace ascend
