// Dot products of a few packed rows with a few rows read in place: the inner loop of matmul and attention.
#pragma once

#include <type_traits>

#include "simd.h"

namespace ascend {

constexpr int kTileRows = 4;
// With registers for their sums, two tiles share each value that is read and widened.
constexpr int kWideRows = kRegisters == 32 ? 2 * kTileRows : kTileRows;

// As many columns as leave the registers for one value of each and one of a row.
constexpr int tile_columns(int rows) { return rows <= 2 || (kRegisters == 32 && rows <= 6) ? 4 : 3; }
constexpr int kColumnGrain = 12;

// A step is one full-width load. bfloat16 is read as pairs: either the CPU multiplies pairs itself,
// or a shift and a mask give the even and the odd values, and packing orders the other side to match.
template <typename T>
struct Step {
  static constexpr bool kPairs = std::is_same_v<T, BFloat16>;
  static constexpr int kValues = kPairs ? 2 * kLanes : kLanes;
  static constexpr int kVectors = kPairs && !kHasPairDot ? 2 : 1;

  static int64_t packed_vectors(int64_t depth) { return ceil_div(depth, kValues) * kVectors; }

  static ASCEND_INLINE Vec vector(const T* values, int part) {
    if constexpr (!kPairs) return load(values);
    const Bits pairs = read_as<Bits>(values);
    if constexpr (kHasPairDot) return (Vec)pairs;
    return (Vec)(part == 0 ? pairs << 16 : pairs & 0xffff0000);
  }

  static ASCEND_INLINE Vec accumulate(Vec sum, Vec a, Vec b) {
    if constexpr (kPairs && kHasPairDot) return add_pair_dot(sum, a, b);
    return sum + a * b;
  }

  static ASCEND_INLINE Vec as_floats(Vec sum) { return sum; }
};

// Bytes are widened to 16 bits and summed exactly in 32. A Vec only carries their bits.
template <>
struct Step<int8_t> {
  static constexpr int kValues = 2 * kLanes, kVectors = 1;

  static int64_t packed_vectors(int64_t depth) { return ceil_div(depth, kValues); }
  static ASCEND_INLINE Vec vector(const int8_t* values, int) { return (Vec)load_words(values); }

  static ASCEND_INLINE Vec accumulate(Vec sum, Vec a, Vec b) {
    return (Vec)((Bits)sum + (Bits)word_pair_dot((Words)a, (Words)b));
  }

  static ASCEND_INLINE Vec as_floats(Vec sum) { return __builtin_convertvector((Ints)sum, Vec); }
};

// The last, partial step of a row, with zeros after it.
template <typename T>
struct Tail {
  T values[Step<T>::kValues];

  __attribute__((noinline)) const T* of(const T* row, int64_t depth) {
    const int64_t count = depth % Step<T>::kValues;
    std::memset(static_cast<void*>(values), 0, sizeof values);
    std::memcpy(static_cast<void*>(values), row + depth - count, count * sizeof(T));
    return values;
  }
};

// Step's vectors of the values from `first` on.
template <typename T>
ASCEND_INLINE void read_step(const T* row, int64_t depth, int64_t first, Vec* target, int64_t stride) {
  Tail<T> tail;
  const T* values = first + Step<T>::kValues <= depth ? row + first : tail.of(row, depth);
  for (int part = 0; part < Step<T>::kVectors; ++part) target[part * stride] = Step<T>::vector(values, part);
}

// Packs a row as row `index` of `packed`, where the kTileRows rows of a tile are interleaved.
template <typename T>
void pack_row(const T* row, int64_t depth, int64_t index, Vec* packed) {
  using S = Step<T>;
  Vec* target = packed + index / kTileRows * kTileRows * S::packed_vectors(depth) + index % kTileRows;
  for (int64_t k = 0; k < depth; k += S::kValues, target += S::kVectors * kTileRows)
    read_step(row, depth, k, target, kTileRows);
}

// out[row * out_stride + column] = tile[row] . columns[column]. Writes four floats to each row.
// Meanwhile prefetches what lies `ahead` bytes after each column.
template <typename T, int kRows, bool kPrefetch>
ASCEND_INLINE void dot_tile(const Vec* tile, const T* const* columns, int64_t depth, float* out,
                            int64_t out_stride, int64_t ahead) {
  using S = Step<T>;
  constexpr int kColumns = tile_columns(kRows);
  Tail<T> tails[kColumns];
  const T* padded[kColumns];
  if (depth % S::kValues != 0) {
    for (int column = 0; column < kColumns; ++column)
      padded[column] = tails[column].of(columns[column], depth);
  }
  Vec sums[kRows][4] = {};
  const int64_t second_tile = kTileRows * (S::packed_vectors(depth) - 1);
  const auto step = [&](const T* const* sources, int64_t k) __attribute__((always_inline)) {
#pragma GCC unroll 2
    for (int part = 0; part < S::kVectors; ++part, tile += kTileRows) {
      Vec values[kColumns];
#pragma GCC unroll 4
      for (int column = 0; column < kColumns; ++column) values[column] = S::vector(sources[column] + k, part);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        Vec factor = tile[row < kTileRows ? row : second_tile + row];
        if constexpr (kRows > 2) keep_in_register(factor);
#pragma GCC unroll 4
        for (int column = 0; column < kColumns; ++column) {
          sums[row][column] = S::accumulate(sums[row][column], factor, values[column]);
        }
      }
      // Reading the pairs again costs less than the registers that would keep them.
      if constexpr (S::kVectors == 2 && (kRegisters == 16 || kRows > 4)) asm volatile("" ::: "memory");
    }
  };
  const T* sources[kColumns];
  std::copy_n(columns, kColumns, sources);
  int64_t k = 0;
  for (; k + S::kValues <= depth; k += S::kValues) {
    if constexpr (kPrefetch) {
#pragma GCC unroll 4
      for (const T* source : sources) prefetch(reinterpret_cast<const char*>(source + k) + ahead);
    }
    step(sources, k);
  }
  if (k < depth) step(padded, 0);
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
    const Quad totals = sum_each(S::as_floats(sums[row][0]), S::as_floats(sums[row][1]),
                                 S::as_floats(sums[row][2]), S::as_floats(sums[row][3]));
    std::memcpy(out + row * out_stride, &totals, sizeof totals);
  }
}

// Calls `body` with the row count of a tile as a compile-time constant.
template <int kMost = kTileRows, typename Body>
ASCEND_INLINE void with_tile_rows(int64_t rows, Body&& body) {
  if constexpr (kMost > 1) {
    if (rows < kMost) return with_tile_rows<kMost - 1>(rows, body);
  }
  body(std::integral_constant<int, kMost>());
}

}  // namespace ascend
