// out = x @ weight.T + bias, with the weight read where it lies.
#include "linear.h"

#include "activation.h"
#include "by_columns.h"
#include "panel.h"

namespace ascend {
namespace {

// Packed rows of x stay in the last-level cache, and a block of the weight in the core's own.
constexpr int64_t kPackedBytes = 2 << 20, kBlockBytesPerPass = (3 << 9) * kWideRows, kBlockBytes = 96 << 10;

constexpr int64_t kStreamedRows = 2048, kStreamAheadBytes = 2048;
// With fewer rows, tiles are as quick as panels, and pad less.
constexpr int64_t kFewestPanelRows = 4 * kLanes, kPanelBlock = 96, kMostRows = 256;
static_assert(kPanelBlock % kPanelColumns == 0 && kPanelBlock % kLanes == 0);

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
      dot_tile<T, kRows, true>(tile, columns, depth, sums, sums_stride, (block.end - block.begin) * stride);
    } else {
      dot_tile<T, kRows, false>(tile, columns, depth, sums, sums_stride, 0);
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
    dot_tile<T, kRows, true>(tile, columns, depth, products[0], 4, kStreamAheadBytes);
    for (int row = 0; row < kRows; ++row) {
      for (int column = 0; column < kColumns; ++column)
        sums[row * sums_stride + indices[column]] = products[row][column];
    }
  }
}

// Some rows of a matmul: where their operands lie, and what turns their sums into results.
class Rows {
 public:
  Rows(const Linear& linear, const int64_t* chosen, Range rows)
      : count(rows.end - rows.begin), linear_(linear) {
    static thread_local Scratch scratch;
    rows_ = scratch.get<Row>(count);
    for (int64_t row = 0; row < count; ++row) {
      const int64_t index = chosen ? chosen[rows.begin + row] : rows.begin + row;
      const float scale = linear.x_scales ? read_float(linear.x_scales.dtype, linear.x_scales.row(index)) : 1;
      rows_[row] = {linear.x.row(index), linear.out.row(index),
                    linear.base ? linear.base.row(index) : nullptr, scale};
    }
  }

  template <typename T>
  const T* x(int64_t row) const {
    return reinterpret_cast<const T*>(rows_[row].x);
  }

  void start_block(int64_t first, int64_t width) {
    static thread_local Scratch scratch;
    const Tensor &bias = linear_.bias, &scales = linear_.weight_scales;
    first_ = first, width_ = width;
    biases_ = scratch.get<float>(3 * round_up(width, kLanes));
    scales_ = biases_ + round_up(width, kLanes), bases_ = scales_ + round_up(width, kLanes);
    if (bias) widen(bias.dtype, bias.at(first), width, biases_);
    for (int64_t i = 0; scales && i < width; ++i) scales_[i] = read_float(scales.dtype, scales.at(first + i));
  }

  void finish(int64_t row, float* sums) const {
    for (int64_t i = 0; linear_.x_scales && i < width_; i += kLanes)
      store(sums + i, load(sums + i) * rows_[row].scale * load(scales_ + i));
    for (int64_t i = 0; linear_.bias && i < width_; i += kLanes)
      store(sums + i, load(sums + i) + load(biases_ + i));
    for (int64_t i = 0; linear_.activation >= 0 && i < width_; i += kLanes)
      store(sums + i, activate(linear_.activation, load(sums + i)));
    if (const Tensor& base = linear_.base) {
      widen(base.dtype, rows_[row].base + first_ * size_of(base.dtype), width_, bases_);
      for (int64_t i = 0; i < width_; i += kLanes)
        store(sums + i, load(bases_ + i) + linear_.scale * load(sums + i));
    }
    narrow(sums, width_, linear_.out.dtype, rows_[row].out + first_ * size_of(linear_.out.dtype));
  }

  const int64_t count;

 private:
  struct Row {
    const char* x;
    char* out;
    const char* base;
    float scale;
  };

  const Linear& linear_;
  Row* rows_;
  int64_t first_ = 0, width_ = 0;
  float *biases_ = nullptr, *scales_ = nullptr, *bases_ = nullptr;
};

thread_local Scratch packed_memory, sums_memory;

template <typename T>
void multiply_panels(Rows& part, const Vec* panels, const Tensor& weight, Range columns) {
  const int64_t depth = weight.width(), count = ceil_div(part.count, kLanes);
  Vec* sums = sums_memory.get<Vec>(count * kPanelBlock);
  const auto list = [&](int64_t first, int64_t offset, const T** rows) {
    for (int column = 0; column < kPanelColumns; ++column)
      rows[column] =
          reinterpret_cast<const T*>(weight.at(std::min(first + column, columns.end - 1))) + offset;
  };
  PanelColumns<T> factors;
  for (int64_t block = columns.begin; block < columns.end; block += kPanelBlock) {
    const int64_t end = std::min(block + kPanelBlock, columns.end);
    for (int64_t at = 0; at < depth; at += factors.kValues) {
      for (int64_t first = block; first < end; first += kPanelColumns) {
        const T *rows[kPanelColumns], *coming[kPanelColumns];
        list(first, 0, rows);
        if (first + kPanelColumns < end) {
          list(first + kPanelColumns, at, coming);
        } else {
          at + factors.kValues < depth ? list(block, at + factors.kValues, coming) : list(end, 0, coming);
        }
        factors.read(rows, depth, at);
        factors.multiply(panels, count, sums + first - block, kPanelBlock, coming);
      }
    }
    part.start_block(block, end - block);
    for (int64_t top = 0; top < part.count; top += kLanes) {
      alignas(64) float totals[kLanes][kPanelBlock];
      unpack_panel(sums + top / kLanes * kPanelBlock, end - block, totals[0], kPanelBlock);
      for (int64_t row = top; row < std::min(top + kLanes, part.count); ++row)
        part.finish(row, totals[row - top]);
    }
  }
}

template <typename T>
void pack_and_multiply_panels(Rows& part, const Tensor& weight, Pieces& pieces) {
  const Vec* panels =
      pack_panels<T>(part.count, weight.width(), packed_memory, [&](int64_t row) { return part.x<T>(row); });
  while (const auto columns = pieces.take()) multiply_panels<T>(part, panels, weight, *columns);
}

template <typename T>
void multiply_tiles(Rows& part, const Vec* packed, const Tensor& weight, Range columns) {
  const int64_t depth = weight.width(), row_vectors = Step<T>::packed_vectors(depth);
  const int64_t count = part.count, passes = ceil_div(count, kWideRows);
  const int64_t block_bytes = std::min(kBlockBytes, kBlockBytesPerPass * passes);
  const int64_t block_size =
      passes == 1 ? kStreamedRows : round_up(ceil_div(block_bytes, (depth + 1) * sizeof(T)), kColumnGrain);
  const int64_t stride = round_up(block_size + 4, kLanes);
  float* sums = sums_memory.get<float>(kWideRows * stride);

  for (int64_t first = columns.begin; first < columns.end; first += block_size) {
    const int64_t width = std::min(block_size, columns.end - first);
    part.start_block(first, width);
    for (int64_t pass = 0; pass < passes; ++pass) {
      const int64_t top = pass * kWideRows, height = std::min<int64_t>(kWideRows, count - top);
      with_tile_rows<kWideRows>(height, [&](auto tile_rows) {
        if (passes == 1)
          return multiply_streams<T, tile_rows>(packed, weight, {first, first + width}, sums, stride);
        multiply_block<T, tile_rows>(packed + top * row_vectors, weight, {first, first + width}, pass, passes,
                                     sums, stride);
      });
      for (int64_t row = 0; row < height; ++row) part.finish(top + row, sums + row * stride);
    }
  }
}

template <typename T>
void pack_and_multiply_tiles(Rows& part, const Tensor& weight, Pieces& pieces) {
  const int64_t depth = weight.width();
  Vec* packed = packed_memory.get<Vec>(round_up(part.count, kWideRows) * Step<T>::packed_vectors(depth));
  for (int64_t row = 0; row < part.count; ++row) pack_row(part.x<T>(row), depth, row, packed);
  while (const auto columns = pieces.take()) multiply_tiles<T>(part, packed, weight, *columns);
}

// For a weight whose columns are contiguous.
template <typename T>
void multiply_by_columns(Rows& part, const Tensor& x, const Tensor& weight, Range columns) {
  const int64_t depth = weight.width(), x_stride = round_up(depth, kLanes) + kLanes;
  float* factors = packed_memory.get<float>(part.count * x_stride);
  for (int64_t row = 0; row < part.count; ++row)
    widen(x.dtype, part.x<char>(row), depth, factors + row * x_stride);
  const int64_t block = ByColumns<T>::block_width(part.count);
  float* sums = sums_memory.get<float>(part.count * block);
  for (int64_t first = columns.begin; first < columns.end; first += block) {
    const int64_t width = std::min(block, columns.end - first);
    ByColumns<T>{factors,           part.count, x_stride, depth, weight.at(first),
                 weight.strides[1], width,      sums,     block}
        .multiply();
    part.start_block(first, width);
    for (int64_t row = 0; row < part.count; ++row) part.finish(row, sums + row * block);
  }
}

}  // namespace

void multiply(const Linear& linear, int64_t count, const int64_t* chosen, Team& team) {
  const int64_t width = linear.out.width(), depth = linear.x.width();
  const bool by_columns = !linear.weight.holds_rows();
  const int64_t batch =
      std::min(kMostRows, round_up(ceil_div(kPackedBytes, 4 * depth + 64), kFewestPanelRows));
  const auto with_input_type = [&](auto&& body) {
    linear.x.dtype == DType::kInt8 ? body(int8_t()) : with_float_type(linear.x.dtype, body);
  };
  // Each batch reads the whole weight anyway. Threads that have a batch each need not all pack every row.
  if (team.size > 1 && count >= team.size * batch && depth > 0 && !by_columns) {
    Pieces pieces = team.pieces(count, kFewestPanelRows, depth * width);
    while (const auto rows = pieces.take()) {
      for (int64_t top = rows->begin; top < rows->end; top += batch) {
        Rows part(linear, chosen, {top, std::min(top + batch, rows->end)});
        Pieces columns({0, width});
        with_input_type(
            [&]<typename T>(T) { pack_and_multiply_panels<InPanels<T>>(part, linear.weight, columns); });
      }
    }
    return;
  }
  // Threads split the weight, so that each byte of it is read once; a narrow weight splits the rows too.
  const int64_t column_parts = std::clamp<int64_t>(width / (2 * kColumnGrain), 1, team.size);
  const int64_t row_parts = team.size / column_parts;
  if (team.rank >= column_parts * row_parts) return;
  const Range columns =
      split(width, team.rank % column_parts, column_parts, by_columns ? 4 * kLanes : kColumnGrain);
  const Range rows = split(count, team.rank / column_parts, row_parts, kTileRows);
  with_input_type([&]<typename T>(T) {
    for (int64_t top = rows.begin; top < rows.end; top += batch) {
      Rows part(linear, chosen, {top, std::min(top + batch, rows.end)});
      if constexpr (!std::is_same_v<T, int8_t>) {
        if (by_columns) {
          multiply_by_columns<T>(part, linear.x, linear.weight, columns);
          continue;
        }
      }
      const bool in_panels = rows.end - rows.begin >= kFewestPanelRows && depth > 0;
      Pieces pieces =
          column_parts < team.size ? Pieces(columns) : team.pieces(width, kColumnGrain, depth * part.count);
      (in_panels ? pack_and_multiply_panels<InPanels<T>> : pack_and_multiply_tiles<T>)(part, linear.weight,
                                                                                       pieces);
    }
  });
}

void Linear::check() const {
  require_float_rows(out);
  require(weight.rank() == 2, "linear: the weight is no matrix");
  const bool holds_columns = weight.dtype <= DType::kHalf && weight.strides[0] == size_of(weight.dtype);
  require(x.holds_rows() && (weight.holds_rows() || holds_columns) && weight.dtype == x.dtype &&
              weight.width() == x.width(),
          "linear: the weight does not fit the input");
  require(out.rows() == x.rows() && out.width() == weight.rows(), "linear: wrong output shape");
  require(!bias || (bias.holds_float_rows() && bias.sizes == std::vector{out.width()}), "linear: wrong bias");
  require(!base || (base.holds_float_rows() && base.sizes == out.sizes), "linear: wrong base");
  require_index(activation, -1, kActivationCount, "activation");
  if (x.dtype != DType::kInt8)
    return require(x.holds_float_rows() && !x_scales && !weight_scales, "linear: wrong dtype");
  require(x_scales.holds_float_rows() && x_scales.width() == 1 && x_scales.rows() == x.rows() &&
              weight_scales && weight_scales.dtype <= DType::kHalf &&
              weight_scales.sizes == std::vector{out.width()},
          "linear: expected a scale for each row of the input and of the weight");
}

// Takes x and its scales, then an output, a weight, a bias and scales for each projection of it.
ASCEND_KERNEL(linear) {
  std::vector<Linear> projections;
  // A joint projection has up to three weights, each with its own result.
  for (const std::string suffix : {"", "_2", "_3"}) {
    if (!suffix.empty() && !arguments.optional_tensor("weight" + suffix)) break;
    projections.push_back({arguments.tensor("out" + suffix), arguments.tensor("x"),
                           arguments.tensor("weight" + suffix), arguments.optional_tensor("bias" + suffix),
                           arguments.optional_tensor("x_scales"), arguments.optional_tensor("weight_scales"),
                           int(arguments.scalar_or("activation", -1)), arguments.optional_tensor("base"),
                           float(arguments.scalar_or("scale", 1))});
    projections.back().check();
  }
  return [projections](Team& team) {
    for (const Linear& linear : projections) multiply(linear, linear.x.rows(), nullptr, team);
  };
}

}  // namespace ascend
