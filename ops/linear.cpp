// out = x @ weight.T + bias, with the weight read where it lies.
#include "linear.h"

#include "dot.h"

namespace ascend {
namespace {

// Packed rows of x stay in the last-level cache, and a block of the weight in the core's own.
constexpr int64_t kPackedBytes = 2 << 20, kBlockBytesPerPass = (3 << 9) * kWideRows, kBlockBytes = 96 << 10;

constexpr int64_t kStreamedRows = 2048, kStreamAheadBytes = 1024;

// One tile of rows against a block of the weight. The `passes` over a block take turns at prefetching the
// next.
template <typename T, int kRows>
__attribute__((noinline)) void multiply_block(const Vec* tile, const Tensor& weight, Range block,
                                              int64_t pass, int64_t passes, float* sums,
                                              int64_t sums_stride) {
  constexpr int kColumns = tile_columns(kRows);
  const int64_t depth = weight.width(), stride = weight.strides[0];
  const char* const base = weight.data;
  for (int64_t first = block.begin; first < block.end; first += kColumns, sums += kColumns) {
    const T* columns[kColumns];
    for (int column = 0; column < kColumns; ++column) {
      columns[column] = reinterpret_cast<const T*>(base + std::min(first + column, block.end - 1) * stride);
    }
    if (pass-- == 0) {
      pass = passes - 1;
      dot_tile<T, kRows, kSecondLevel>(tile, columns, depth, sums, sums_stride,
                                       (block.end - block.begin) * stride);
    } else {
      dot_tile<T, kRows, kNowhere>(tile, columns, depth, sums, sums_stride, 0);
    }
  }
}

// With one tile of rows, memory is the limit. It delivers most when a core reads several distant streams at
// once.
template <typename T, int kRows>
__attribute__((noinline)) void multiply_streams(const Vec* tile, const Tensor& weight, Range block,
                                                float* sums, int64_t sums_stride) {
  constexpr int kColumns = tile_columns(kRows);
  const int64_t depth = weight.width(), stride = weight.strides[0], count = block.end - block.begin;
  const int64_t length = ceil_div(count, kColumns);
  const char* const base = weight.at(block.begin);
  for (int64_t step = 0; step < length; ++step) {
    const T* columns[kColumns];
    int64_t indices[kColumns];
    for (int column = 0; column < kColumns; ++column) {
      indices[column] = std::min(column * length + step, count - 1);
      columns[column] = reinterpret_cast<const T*>(base + indices[column] * stride);
    }
    float products[kRows][4];
    dot_tile<T, kRows, kFirstLevel>(tile, columns, depth, products[0], 4, kStreamAheadBytes);
    for (int row = 0; row < kRows; ++row) {
      for (int column = 0; column < kColumns; ++column)
        sums[row * sums_stride + indices[column]] = products[row][column];
    }
  }
}

template <typename T>
void multiply_part(const Linear& linear, const int64_t* chosen, Range rows, Range columns) {
  static thread_local Scratch packed_memory, sums_memory, address_memory;
  const auto& [out, x, weight, bias, x_scales, weight_scales] = linear;
  const int64_t depth = x.width(), row_vectors = Step<T>::packed_vectors(depth);
  const int64_t count = rows.end - rows.begin, passes = ceil_div(count, kWideRows);

  Vec* packed = packed_memory.get<Vec>(passes * kWideRows * row_vectors);
  char** out_rows = address_memory.get<char*>(count);
  for (int64_t row = 0; row < count; ++row) {
    const int64_t index = chosen ? chosen[rows.begin + row] : rows.begin + row;
    pack_row(reinterpret_cast<const T*>(x.row(index)), depth, row, packed);
    out_rows[row] = out.row(index);
  }

  const int64_t block_bytes = std::min(kBlockBytes, kBlockBytesPerPass * passes);
  const int64_t block_size =
      passes == 1 ? kStreamedRows : round_up(ceil_div(block_bytes, (depth + 1) * sizeof(T)), kColumnGrain);
  const int64_t stride = round_up(block_size + 4, kLanes);
  float* sums = sums_memory.get<float>((kWideRows + 2) * stride);
  float *biases = sums + kWideRows * stride, *scales = biases + stride;

  for (int64_t first = columns.begin; first < columns.end; first += block_size) {
    const int64_t width = std::min(block_size, columns.end - first);
    if (bias) widen(bias.dtype, bias.at(first), width, biases);
    for (int64_t i = 0; weight_scales && i < width; ++i)
      scales[i] = read_float(weight_scales.dtype, weight_scales.at(first + i));
    for (int64_t pass = 0; pass < passes; ++pass) {
      const int64_t top = pass * kWideRows, height = std::min<int64_t>(kWideRows, count - top);
      with_tile_rows<kWideRows>(height, [&](auto tile_rows) {
        if (passes == 1)
          return multiply_streams<T, tile_rows>(packed, linear.weight, {first, first + width}, sums, stride);
        multiply_block<T, tile_rows>(packed + top * row_vectors, linear.weight, {first, first + width}, pass,
                                     passes, sums, stride);
      });
      for (int64_t row = 0; row < height; ++row) {
        float* totals = sums + row * stride;
        if (x_scales) {
          const int64_t index = rows.begin + top + row;
          const float scale = read_float(x_scales.dtype, x_scales.row(chosen ? chosen[index] : index));
          for (int64_t i = 0; i < width; i += kLanes)
            store(totals + i, load(totals + i) * scale * load(scales + i));
        }
        for (int64_t i = 0; bias && i < width; i += kLanes)
          store(totals + i, load(totals + i) + load(biases + i));
        narrow(totals, width, out.dtype, out_rows[top + row] + first * size_of(out.dtype));
      }
    }
  }
}

}  // namespace

void multiply(const Linear& linear, int64_t count, const int64_t* chosen, Team& team) {
  const int64_t width = linear.out.width();
  // Threads split the weight, so that each byte of it is read once; a narrow weight splits the rows too.
  const int64_t column_parts = std::clamp<int64_t>(width / (2 * kColumnGrain), 1, team.size);
  const int64_t row_parts = team.size / column_parts;
  if (team.rank >= column_parts * row_parts) return;
  const Range columns = split(width, team.rank % column_parts, column_parts, kColumnGrain);
  const Range rows = split(count, team.rank / column_parts, row_parts, kTileRows);
  const int64_t batch = round_up(ceil_div(kPackedBytes, 4 * linear.x.width() + 64), kTileRows);
  const auto multiply_as = [&](auto type) {
    for (int64_t top = rows.begin; top < rows.end; top += batch) {
      multiply_part<decltype(type)>(linear, chosen, {top, std::min(top + batch, rows.end)}, columns);
    }
  };
  linear.x.dtype == DType::kInt8 ? multiply_as(int8_t()) : with_float_type(linear.x.dtype, multiply_as);
}

void Linear::check() const {
  require_float_rows(out);
  require(x.holds_rows() && weight.holds_rows() && weight.rank() == 2 && weight.dtype == x.dtype &&
              weight.width() == x.width(),
          "linear: the weight does not fit the input");
  require(out.rows() == x.rows() && out.width() == weight.rows(), "linear: wrong output shape");
  require(!bias || (bias.holds_float_rows() && bias.sizes == std::vector{out.width()}), "linear: wrong bias");
  if (x.dtype != DType::kInt8)
    return require(x.holds_float_rows() && !x_scales && !weight_scales, "linear: wrong dtype");
  require(x_scales.holds_float_rows() && x_scales.width() == 1 && x_scales.rows() == x.rows() &&
              weight_scales && weight_scales.dtype <= DType::kHalf &&
              weight_scales.sizes == std::vector{out.width()},
          "linear: expected a scale for each row of the input and of the weight");
}

// Takes x and its scales, then an output, a weight, a bias and scales for each projection of it.
ASCEND_KERNEL(linear) {
  const auto& tensors = arguments.tensors;
  std::vector<Linear> projections;
  for (size_t first = 2; first < tensors.size(); first += 4) {
    projections.push_back({tensors.at(first), tensors[0], tensors.at(first + 1), tensors.at(first + 2),
                           tensors[1], tensors.at(first + 3)});
    projections.back().check();
  }
  return [projections](Team& team) {
    for (const Linear& linear : projections) multiply(linear, linear.x.rows(), nullptr, team);
  };
}

}  // namespace ascend
