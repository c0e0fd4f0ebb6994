// out[..., head, :] = x[..., head, :] @ weights[head], with either dimension of the matrices contiguous.
#include "dot.h"
#include "linear.h"

namespace ascend {
namespace {

// Adds up the matrix's rows, each times one channel of each row of x.
template <typename T, int kRows>
void combine_rows(const Linear& head, int64_t top) {
  static thread_local Scratch scratch;
  constexpr int kVectors = kRows <= 2 || kRegisters == 32 ? 4 : 2;
  const Tensor& matrix = head.weight;
  const int64_t depth = matrix.sizes[0], width = matrix.sizes[1],
                stride = round_up(std::max(depth, width), kLanes);
  float *factors = scratch.get<float>(2 * kRows * stride), *totals = factors + kRows * stride;
  for (int row = 0; row < kRows; ++row)
    widen(head.x.dtype, head.x.row(top + row), depth, factors + row * stride);
  int64_t first = 0;
  for (; first + kVectors * kLanes <= width; first += kVectors * kLanes) {
    Vec sums[kRows][kVectors] = {};
    for (int64_t k = 0; k < depth; ++k) {
      const T* source = reinterpret_cast<const T*>(matrix.at(k)) + first;
      prefetch(source + 128 / sizeof(T));
#pragma GCC unroll 4
      for (int part = 0; part < kVectors; ++part) {
        const Vec values = load(source + part * kLanes);
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) sums[row][part] += factors[row * stride + k] * values;
      }
    }
    for (int row = 0; row < kRows; ++row)
      std::memcpy(totals + row * stride + first, sums[row], sizeof sums[row]);
  }
  for (int row = 0; row < kRows; ++row) {
    for (int64_t column = first; column < width; ++column) {
      float total = 0;
      for (int64_t k = 0; k < depth; ++k)
        total += factors[row * stride + k] * float(reinterpret_cast<const T*>(matrix.at(k))[column]);
      totals[row * stride + column] = total;
    }
    narrow(totals + row * stride, width, head.out.dtype, head.out.row(top + row));
  }
}

}  // namespace

ASCEND_KERNEL(head_linear) {
  const Tensor &out = arguments.tensor("out"), &x = arguments.tensor("x");
  Tensor weights = arguments.tensor("weights");
  require_float_rows(out, x);
  const int dim = x.rank() - 2;
  require(dim >= 0 && weights.rank() == 3 && weights.dtype == x.dtype && out.rank() == x.rank() &&
              out.rows() == x.rows() && out.sizes[dim] == x.sizes[dim] &&
              weights.sizes == std::vector{x.sizes[dim], x.width(), out.width()},
          "head_linear: the weights do not fit the input");
  const bool transposed = !weights.holds_rows();
  if (transposed)
    std::swap(weights.sizes[1], weights.sizes[2]), std::swap(weights.strides[1], weights.strides[2]);
  require_float_rows(weights);
  std::vector<Linear> heads;
  for (int64_t head = 0; head < x.sizes[dim]; ++head)
    heads.push_back({out.select(dim, head), x.select(dim, head), weights.select(0, head)});

  return [heads, transposed](Team& team) {
    Team alone = team.alone();
    const Range share = team.share(heads.size());
    for (int64_t index = share.begin; index < share.end; ++index) {
      const Linear& head = heads[index];
      const int64_t rows = head.x.rows();
      if (transposed) multiply(head, rows, nullptr, alone);
      for (int64_t top = 0; !transposed && top < rows; top += kTileRows) {
        with_float_type(head.x.dtype, [&](auto type) {
          with_tile_rows(rows - top,
                         [&](auto tile_rows) { combine_rows<decltype(type), tile_rows>(head, top); });
        });
      }
    }
  };
}

}  // namespace ascend
