// The dot product of one full-width load of 4- or 8-bit codes with x, lane by lane. x is put in the order
// that masks give the codes in, so the codes are never shuffled.
#pragma once

#include "simd.h"

namespace ascend {

// Values whose largest has these bits become 16-bit multiples of this power of two. That is exact for a
// bfloat16 down to a 128th of the largest, and any value is within 2^-15 of the largest.
ASCEND_INLINE Vec unit_for(Bits largest) {
  const Bits exponent = largest & 0x7f800000, least = Bits{} + (15 << 23);
  return (Vec)((exponent > least ? exponent : least) - (14 << 23));
}

ASCEND_INLINE Bits steps_of(Vec values, Vec unit) {
  constexpr float kRounder = 0x1.8p23f;
  return (Bits)(values * (Vec)((254 << 23) - (Bits)unit) + kRounder) - (Bits)splat(kRounder);
}

// In both kinds, `pack` takes a vector of x for each code of a lane, and writes kPacked vectors. Where each
// group has a centre of its own, `pack` is given a centre of 1.
template <int kCodeBits>
struct StepInFloats {
  static constexpr int kBits = kCodeBits, kCodes = 32 / kBits, kUnpacked = kCodes, kPacked = kCodes;
  static constexpr bool kRoundsX = false;

  static ASCEND_INLINE void pack(const Vec* x, int, Vec* packed) { std::copy_n(x, kCodes, packed); }

  // Taking the centre off the sum instead would cost float32 some of its digits.
  static ASCEND_INLINE void unpack(Bits words, Ints centres, Vec* codes) {
#pragma GCC unroll 8
    for (int code = 0; code < kCodes; ++code)
      codes[code] =
          __builtin_convertvector((Ints)(words >> code * kBits & ((1 << kBits) - 1)) - centres, Vec);
  }

  template <bool kOwnCentres>
  static ASCEND_INLINE Vec dot(const Vec* codes, Ints, const Vec* packed) {
    Vec total = codes[0] * packed[0];
#pragma GCC unroll 8
    for (int code = 1; code < kCodes; ++code) total += codes[code] * packed[code];
    return total;
  }
};

// For 16-bit floats, at twice the products an instruction. The 4 or 8 values of x in a lane share a unit.
// A Vec only carries the bits of the integers.
template <int kCodeBits>
struct StepInWords {
  static constexpr int kBits = kCodeBits, kCodes = 32 / kBits, kUnpacked = kCodes / 2,
                       kPacked = kUnpacked + 2;
  static constexpr bool kRoundsX = true;

  static ASCEND_INLINE void pack(const Vec* x, int centre, Vec* packed) {
    Bits largest{}, steps[kCodes], total{};
    for (int code = 0; code < kCodes; ++code) {
      const Bits own = (Bits)x[code] & 0x7fffffff;
      largest = own > largest ? own : largest;
    }
    const Vec unit = unit_for(largest);
    for (int code = 0; code < kCodes; ++code) total += steps[code] = steps_of(x[code], unit);
    for (int code = 0; code < kUnpacked; ++code)
      packed[code] = (Vec)((steps[code] & 0xffff) | steps[code + kUnpacked] << 16);
    packed[kUnpacked] = (Vec)(total * uint32_t(-centre)), packed[kUnpacked + 1] = unit;
  }

  static ASCEND_INLINE void unpack(Bits words, Ints, Vec* codes) {
    using Halves = uint16_t __attribute__((vector_size(sizeof(Bits))));
#pragma GCC unroll 4
    for (int code = 0; code < kUnpacked; ++code) {
      const Halves shifted = (Halves)words >> code * kBits;
      codes[code] = (Vec)(code + 1 < kUnpacked ? shifted & uint16_t((1 << kBits) - 1) : shifted);
    }
  }

  template <bool kOwnCentres>
  static ASCEND_INLINE Vec dot(const Vec* codes, Ints centres, const Vec* packed) {
    Ints total = (Ints)(kOwnCentres ? (Bits)packed[kUnpacked] * (Bits)centres : (Bits)packed[kUnpacked]);
#pragma GCC unroll 4
    for (int code = 0; code < kUnpacked; ++code)
      total = add_word_pair_dot(total, (Words)codes[code], (Words)packed[code]);
    return __builtin_convertvector(total, Vec) * packed[kUnpacked + 1];
  }
};

}  // namespace ascend
