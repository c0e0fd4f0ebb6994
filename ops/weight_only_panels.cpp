// Codes that are contiguous along the channels, against several rows of 16-bit floats. A small panel of codes
// is transposed, so that each lane sums 32 channels of one output in integers before anything is scaled.
#include "code_steps.h"
#include "dot.h"
#include "weight_only.h"

namespace ascend {
namespace {

constexpr int kChunk = 32, kPairs = kChunk / 2, kVectors = 2, kOutputs = kVectors * kLanes;
constexpr int64_t kMostRows = 256, kChunksOfPanel = 8, kHighestTile = kRegisters == 32 ? 8 : 4;

// 32 values of a row of x, as integers with one exponent, in the order of the codes.
struct Chunk {
  int32_t pairs[kPairs];
  int32_t centring;
  float unit, total;
};

// What some chunks of kOutputs outputs are multiplied by.
struct Panel {
  Vec codes[kChunksOfPanel][kPairs][kVectors];
  int32_t groups[kChunksOfPanel];
  const Vec *factors, *centres, *addends;  // [group, kVectors]
  int64_t count;
};

// The next outputs' codes, of which some cache lines are fetched with each chunk of each tile.
struct Ahead {
  const char* next;
  int64_t lines;
};

// Four vectors, which hold four 32-bit values from `offset` on of each of kLanes rows.
ASCEND_INLINE void read_transposed(const char* const* rows, int64_t offset, Vec* target) {
  Vec read[4];
#pragma GCC unroll 4
  for (int row = 0; row < 4; ++row) read[row] = load_quads(rows + row, 4, offset);
  transpose_quads(read, target);
}

Chunk pack(const float* x, const int32_t* channels, int centre) {
  Vec values[kChunk / kLanes], largest{}, total{};
  for (Vec& each : values) {
    each = gather(x, channels, kEveryLane), channels += kLanes;
    const Vec magnitude = (Vec)((Bits)each & 0x7fffffff);
    total += each, largest = magnitude > largest ? magnitude : largest;
  }
  const Vec unit = unit_for((Bits)splat(largest_of(largest)));
  Chunk chunk{{}, 0, unit[0], sum(total)};
  Bits steps{};
  for (int at = 0; at < kPairs / kLanes; ++at) {
    const Bits low = steps_of(values[at], unit), high = steps_of(values[at + kPairs / kLanes], unit);
    const Bits pairs = (low & 0xffff) | high << 16;
    std::memcpy(chunk.pairs + at * kLanes, &pairs, sizeof pairs);
    steps += low + high;
  }
  uint32_t all_steps = 0;
  for (int lane = 0; lane < kLanes; ++lane) all_steps += steps[lane];
  chunk.centring = all_steps * -centre;
  return chunk;
}

// `x` has a chunk of each row in turn, and `sums` kVectors for each row.
template <int kRows>
__attribute__((noinline)) void multiply_panel(const Panel& panel, const Chunk* x, Vec* sums, Ahead& ahead) {
  for (int64_t chunk = 0; chunk < panel.count; ++chunk, x += kRows) {
    for (int64_t line = 0; line < ahead.lines; ++line, ahead.next += 64) prefetch(ahead.next);
    Ints totals[kRows][kVectors];
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) totals[row][0] = totals[row][1] = Ints{} + x[row].centring;
#pragma GCC unroll 2
    for (int pair = 0; pair < kPairs; ++pair) {
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const Words values = (Words)(Ints{} + x[row].pairs[pair]);
#pragma GCC unroll 2
        for (int at = 0; at < kVectors; ++at) {
          totals[row][at] = add_word_pair_dot(totals[row][at], (Words)panel.codes[chunk][pair][at], values);
          keep_apart(totals[row][at]);
        }
      }
    }
    const int64_t table = panel.groups[chunk] * kVectors;
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 2
      for (int at = 0; at < kVectors; ++at)
        sums[row * kVectors + at] +=
            __builtin_convertvector(totals[row][at], Vec) * x[row].unit * panel.factors[table + at];
    }
    for (int at = 0; panel.addends && at < kRows * kVectors; ++at)
      sums[at] += panel.addends[table + at % kVectors] * x[at / kVectors].total;
  }
}

template <int kBits>
void fill(Panel& panel, const char* const* words, int64_t first, uint32_t sign_bits) {
  using S = StepInWords<kBits>;
  constexpr int kBytes = kChunk * kBits / 8;
  for (int64_t chunk = 0; chunk < panel.count; ++chunk) {
    const int64_t offset = (first + chunk) * kBytes;
#pragma GCC unroll 4
    for (int part = 0; part < kBytes / 16 * kVectors; ++part) {
      Vec read[4];
      read_transposed(words + part % kVectors * kLanes, offset + part / kVectors * 16, read);
#pragma GCC unroll 4
      for (int word = 0; word < 4; ++word) {
        Vec codes[S::kUnpacked];
        S::unpack((Bits)read[word] ^ sign_bits, Ints{}, codes);
#pragma GCC unroll 4
        for (int code = 0; code < S::kUnpacked; ++code)
          panel.codes[chunk][(part / kVectors * 4 + word) * S::kUnpacked + code][part % kVectors] =
              codes[code];
      }
    }
  }
}

void take_centres_off(Panel& panel) {
  for (int64_t chunk = 0; chunk < panel.count; ++chunk) {
    for (int at = 0; at < kVectors; ++at) {
      const Bits centres = (Bits)panel.centres[panel.groups[chunk] * kVectors + at];
      for (auto& pair : panel.codes[chunk])
        pair[at] = (Vec)((Words)pair[at] - (Words)(centres | centres << 16));
    }
  }
}

// From [kOutputs, groups] to [groups, kVectors].
const Vec* transposed(const float* table, int64_t groups, Vec* target) {
  const char* rows[kOutputs];
  for (int output = 0; output < kOutputs; ++output)
    rows[output] = reinterpret_cast<const char*>(table + output * groups);
  for (int64_t group = 0; group < groups; group += 4) {
    for (int at = 0; at < kVectors; ++at) {
      Vec read[4];
      read_transposed(rows + at * kLanes, group * sizeof(float), read);
      for (int each = 0; each < 4; ++each) target[(group + each) * kVectors + at] = read[each];
    }
  }
  return target;
}

// Of the kOutputs outputs that end with `wanted`, or start the weight, writes the wanted ones.
void multiply(const WeightOnly& linear, const Chunk* x, Range rows, Range wanted) {
  static thread_local Scratch floats, vectors;
  const int64_t groups = linear.groups(), chunks = linear.depth() / kChunk, height = rows.end - rows.begin;
  const int64_t first = std::max<int64_t>(wanted.end - kOutputs, 0), table = round_up(groups, 4) * kVectors;
  const int64_t size = (table + 1) * kLanes;
  const GroupTables given = GroupTables::at(floats.get<float>(3 * size), size, linear.has_addends());
  const bool has_addends = linear.read_groups({first, first + kOutputs}, {0, groups}, given);
  Vec *tables = vectors.get<Vec>(3 * table + height * kVectors), *sums = tables + 3 * table;
  std::fill_n(sums, height * kVectors, Vec{});
  Panel panel;
  panel.factors = transposed(given.factors, groups, tables);
  panel.centres = given.centres ? transposed(given.centres, groups, tables + table) : nullptr;
  panel.addends = has_addends ? transposed(given.addends, groups, tables + 2 * table) : nullptr;
  const char* words[kOutputs];
  for (int output = 0; output < kOutputs; ++output) words[output] = linear.words.at(first + output);
  const int64_t chunks_of_group = chunks / groups, lines = kOutputs * kChunk * linear.bits / 8 / 64;
  Ahead ahead{words[0] + kOutputs * linear.words.strides[0], ceil_div(lines, ceil_div(height, kHighestTile))};
  for (int64_t chunk = 0, group = 0; chunk < chunks; chunk += kChunksOfPanel) {
    panel.count = std::min(kChunksOfPanel, chunks - chunk);
    for (int64_t at = 0; at < panel.count; ++at)
      panel.groups[at] = group += chunk + at == (group + 1) * chunks_of_group;
    (linear.bits == 4 ? fill<4> : fill<8>)(panel, words, chunk, linear.sign_bits());
    if (panel.centres) take_centres_off(panel);
    for (int64_t top = 0; top < height; top += kHighestTile) {
      Ahead none{nullptr, 0};
      with_tile_rows<kHighestTile>(height - top, [&](auto tile_rows) {
        multiply_panel<tile_rows>(panel, x + top * chunks + chunk * tile_rows, sums + top * kVectors,
                                  top / kHighestTile * ahead.lines < lines ? ahead : none);
      });
    }
  }
  for (int64_t row = 0; row < height; ++row)
    linear.finish(rows.begin + row, wanted,
                  reinterpret_cast<float*>(sums + row * kVectors) + wanted.begin - first);
}

}  // namespace

bool suits_panels_of_codes(const WeightOnly& linear) {
  constexpr int64_t kFewestRows = 3;
  return linear.x.rows() >= kFewestRows && linear.out.width() >= kOutputs &&
         linear.group_size() % kChunk == 0 && linear.group_size() % (linear.run * linear.fields()) == 0;
}

Task multiply_panels_of_codes(const WeightOnly& linear) {
  const int64_t depth = linear.depth(), chunks = depth / kChunk, halves = 16 / linear.bits;
  // For each chunk, the channels of the low halves of its pairs, and then of the high halves.
  std::vector<int32_t> channels(depth);
  for (int64_t at = 0; at < depth; ++at) {
    const int64_t word = at % kChunk / (2 * halves), half = at / halves % 2;
    channels[at - at % kChunk + half * kPairs + word * halves + at % halves] =
        linear.channel_of(at / linear.fields(), at % linear.fields());
  }
  return [=](Team& team) {
    static thread_local Scratch floats, packed;
    float* values = floats.get<float>(depth + kLanes);
    const int centre = linear.has_addends() ? 0 : linear.origin();
    for (int64_t top = 0; top < linear.x.rows(); top += kMostRows) {
      const int64_t height = std::min(kMostRows, linear.x.rows() - top);
      Chunk* x = packed.get<Chunk>(height * chunks);
      for (int64_t row = 0; row < height; ++row) {
        const int64_t tile = row - row % kHighestTile, tile_rows = std::min(kHighestTile, height - tile);
        widen(linear.x.dtype, linear.x.row(top + row), depth, values);
        for (int64_t chunk = 0; chunk < chunks; ++chunk)
          x[tile * chunks + chunk * tile_rows + row - tile] = pack(values, &channels[chunk * kChunk], centre);
      }
      Pieces pieces = team.pieces(linear.out.width(), kOutputs, depth * height);
      while (const auto piece = pieces.take()) {
        for (int64_t first = piece->begin; first < piece->end; first += kOutputs)
          multiply(linear, x, {top, top + height}, {first, std::min(first + kOutputs, piece->end)});
      }
    }
  };
}

}  // namespace ascend
