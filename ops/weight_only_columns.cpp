// A weight whose words are contiguous along the outputs, as GPTQ's and ATen's are. Each lane holds an output
// of its own, so nothing is summed across lanes.
#include "dot.h"
#include "weight_only.h"

namespace ascend {
namespace {

constexpr int64_t kMostRows = 64, kChunkChannels = 32, kWidestBlock = 512, kFewestOutputs = 16;
static_assert(kFewestOutputs >= kLanes);

// The words of kLanes outputs.
struct Column {
  const char* words;
  int shift;
  int64_t index;  // of the first in its block
};

// Some channels of one group, for one block of outputs.
struct Chunk {
  const Column* columns;
  int64_t count;
  Range words;
  int64_t word_stride, ahead;
  GroupTables tables;
  uint32_t sign_bits;
};

// x is in the order of the codes. `sums` has a vector for each column of each row.
template <typename Word, int kBits, int kFields, int kRows>
__attribute__((noinline)) void add_chunk(const Chunk& chunk, const float* x, int64_t x_stride, Vec* sums) {
  constexpr int kColumns = kRows == 1 || kRegisters == 32 ? 4 : 2;
  for (int64_t first = 0; first < chunk.count; first += kColumns) {
    Column columns[kColumns];
    Vec factors[kColumns], addends[kColumns], totals[kRows][kColumns] = {};
    Ints centres[kColumns];
#pragma GCC unroll 4
    for (int column = 0; column < kColumns; ++column) {
      columns[column] = chunk.columns[std::min(first + column, chunk.count - 1)];
      factors[column] = load(chunk.tables.factors + columns[column].index);
      addends[column] = load(chunk.tables.addends + columns[column].index);
      centres[column] = (Ints)load(chunk.tables.centres + columns[column].index);
    }
    for (int64_t word = chunk.words.begin; word < chunk.words.end; ++word) {
      prefetch(columns[0].words + word * chunk.word_stride + chunk.ahead);
#pragma GCC unroll 4
      for (int column = 0; column < kColumns; ++column) {
        Bits codes =
            load_unsigned(reinterpret_cast<const Word*>(columns[column].words + word * chunk.word_stride));
        codes = kBits * kFields < 8 ? codes >> columns[column].shift : codes ^ chunk.sign_bits;
#pragma GCC unroll 8
        for (int field = 0; field < kFields; ++field) {
          const Ints code = (Ints)(codes >> field * kBits & ((1 << kBits) - 1)) - centres[column];
          const Vec weight = __builtin_convertvector(code, Vec) * factors[column] + addends[column];
#pragma GCC unroll 4
          for (int row = 0; row < kRows; ++row)
            totals[row][column] += x[row * x_stride + word * kFields + field] * weight;
        }
      }
    }
#pragma GCC unroll 4
    for (int column = 0; column < kColumns; ++column) {
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        if (first + column < chunk.count) sums[row * chunk.count + first + column] += totals[row][column];
      }
    }
  }
}

Column column_at(const WeightOnly& linear, int64_t output, int64_t index) {
  const int64_t block = linear.aten_block;
  if (!block) return {linear.words.at(output), 0, index};
  const int64_t within = output % block, half = block / 2;
  return {linear.words.at(output - within) + within % half, within < half ? 0 : 4, index};
}

template <typename Word, int kBits, int kFields>
void multiply_block(const WeightOnly& linear, const float* x, Range rows, Range outputs) {
  static thread_local Scratch scratch;
  // The last vector ends with the block, and so may overlap the one before it or the block before.
  const Range read{std::min(outputs.begin, outputs.end - kLanes), outputs.end};
  const int64_t width = read.end - read.begin, count = ceil_div(width, kLanes),
                height = rows.end - rows.begin;
  Column columns[kWidestBlock / kLanes];
  for (int64_t column = 0; column < count; ++column) {
    const int64_t index = std::min(column * kLanes, width - kLanes);
    columns[column] = column_at(linear, read.begin + index, index);
  }
  Vec* sums = scratch.get<Vec>(height * count);
  std::fill_n(sums, height * count, Vec{});
  alignas(64) float memory[3 * (kWidestBlock + kLanes)], results[kWidestBlock];
  const GroupTables tables = GroupTables::at(memory, kWidestBlock + kLanes, true);
  const int64_t stride = linear.aten_block ? linear.aten_block / 2 : linear.words.strides[1];
  const int64_t group_words = linear.group_size() / kFields, chunk_words = kChunkChannels / kFields;
  for (int64_t group = 0; group < linear.groups(); ++group) {
    linear.read_groups(read, {group, group + 1}, tables);
    for (int64_t word = group * group_words, end = word + group_words; word < end; word += chunk_words) {
      const Range words{word, std::min(word + chunk_words, end)};
      const Chunk chunk{columns, count, words, stride, chunk_words * stride, tables, linear.sign_bits()};
      for (int64_t top = 0; top < height; top += kTileRows) {
        with_tile_rows(height - top, [&](auto tile_rows) {
          add_chunk<Word, kBits, kFields, tile_rows>(chunk, x + top * linear.depth(), linear.depth(),
                                                     sums + top * count);
        });
      }
    }
  }
  for (int64_t row = 0; row < height; ++row) {
    for (int64_t column = 0; column < count; ++column)
      store(results + columns[column].index, sums[row * count + column]);
    linear.finish(rows.begin + row, outputs, results + outputs.begin - read.begin);
  }
}

}  // namespace

Task multiply_columns_of_codes(const WeightOnly& linear) {
  const int64_t width = linear.out.width(), depth = linear.depth(), fields = linear.fields();
  const Tensor& words = linear.words;
  if (const int64_t block = linear.aten_block) {
    require(linear.bits == 4 && !linear.is_signed && size_of(words.dtype) == 1 && words.holds_rows() &&
                words.strides[0] == words.width() && block > 0 && block % (2 * kLanes) == 0 &&
                width % block == 0,
            "weight_only_linear: the weight is not in whole blocks of ATen's layout");
  } else {
    require(words.strides[0] == size_of(words.dtype) && width >= kFewestOutputs,
            "weight_only_linear: neither the rows nor the columns of the weight are contiguous");
  }
  require(linear.group_size() % (linear.run * fields) == 0,
          "weight_only_linear: a word spans several groups");
  std::vector<int32_t> channels(depth);
  for (int64_t at = 0; at < depth; ++at) channels[at] = linear.channel_of(at / fields, at % fields);
  const auto multiply = fields == 8        ? multiply_block<uint32_t, 4, 8>
                        : fields == 2      ? multiply_block<uint8_t, 4, 2>
                        : linear.bits == 4 ? multiply_block<uint8_t, 4, 1>
                                           : multiply_block<uint8_t, 8, 1>;

  return [=](Team& team) {
    static thread_local Scratch scratch;
    for (int64_t top = 0; top < linear.x.rows(); top += kMostRows) {
      const int64_t height = std::min(kMostRows, linear.x.rows() - top),
                    block = height > 8 ? 128 : kWidestBlock;
      float *x = scratch.get<float>((height + 1) * depth + kLanes), *in_order = x + height * depth;
      for (int64_t row = 0; row < height; ++row) {
        widen(linear.x.dtype, linear.x.row(top + row), depth, in_order);
        for (int64_t at = 0; at < depth; ++at) x[row * depth + at] = in_order[channels[at]];
      }
      Pieces pieces = team.pieces(width, 64, depth * height);
      while (const auto piece = pieces.take()) {
        for (int64_t first = piece->begin; first < piece->end; first += block)
          multiply(linear, x, {top, top + height}, {first, std::min(first + block, piece->end)});
      }
    }
  };
}

}  // namespace ascend
