// What the instructions of instructions.h do, by Intel's Software Developer's Manual, in portable
// code. Where the CPU would fault, these throw std::runtime_error.
#pragma once

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "cpu/kernels/simd/units/instructions.h"

namespace tileconv::cpu::TILECONV_TARGET {

// A subnormal becomes a zero of its sign.
TILECONV_INLINE Floats flushed(Floats value) {
  const Words has_exponent = -(bits(value) & 0x7f800000) >> 31;
  return from_bits(bits(value) & (-has_exponent | 0x80000000));
}

// Adds the products of the pairs' first (0) or second (1) terms. They are exact in float64, which
// has so many digits that rounding the sum twice is the same as rounding it once.
[[gnu::noinline]] inline Floats add_products(Floats sums, Words a, Words b, int term) {
  using Doubles = Vector<double, kLanes<float>>;
  const Floats of_a = flushed(from_bits(a >> (16 * term) << 16));
  const Floats of_b = flushed(from_bits(b >> (16 * term) << 16));
  const Doubles total =
      __builtin_convertvector(of_a, Doubles) * __builtin_convertvector(of_b, Doubles) +
      __builtin_convertvector(flushed(sums), Doubles);
  return flushed(__builtin_convertvector(total, Floats));
}

[[gnu::noinline]] inline Floats vdpbf16ps(Floats sums, Words a, Words b) {
  return add_products(add_products(sums, a, b, 1), a, b, 0);
}

[[gnu::noinline]] inline Shorts vcvtne2ps2bf16(Floats high, Floats low) {
  constexpr std::uint32_t kInfinity = 0x7f800000, kQuiet = 0x00400000;
  const Words halves[] = {bits(flushed(low)), bits(flushed(high))};
  Shorts result{};
  for (int i = 0; i < kLanes<std::uint16_t>; ++i) {
    const std::uint32_t value = halves[i / kLanes<float>][i % kLanes<float>];
    const bool is_nan = (value & 0x7fffffff) > kInfinity;
    result[i] = (is_nan ? value | kQuiet : value + 0x7fff + (value >> 16 & 1)) >> 16;
  }
  return result;
}

TILECONV_INLINE Words vpmovzxwd(Halves values) { return extend(values); }

inline constexpr int kMostTileRows = 16;

struct TileRegisters {
  TileShapes shapes;
  Words rows[kTiles][kMostTileRows];
};
inline thread_local TileRegisters tile_registers;

inline void fault_if(bool wrong, const char* fault) {
  if (wrong) throw std::runtime_error(fault);
}

inline void tilerelease() { tile_registers = {}; }

inline void ldtilecfg(const TileShapes& shapes) {
  fault_if(shapes.palette > 1, "#GP: there is no such palette");
  if (shapes.palette == 0) return tilerelease();
  fault_if(std::ranges::max(shapes.reserved) != 0, "#GP: a reserved byte is set");
  for (int tile = 0; tile < 2 * kTiles; ++tile) {
    const int rows = shapes.rows[tile], bytes = shapes.row_bytes[tile];
    fault_if(rows > (tile < kTiles ? kMostTileRows : 0) || bytes > kVectorBytes ||
                 (rows == 0) != (bytes == 0),
             "#GP: the palette has no such tile");
  }
  tile_registers = {shapes};
}

struct TileRegister {
  explicit TileRegister(int tile)
      : rows(tile_registers.shapes.rows[tile]),
        bytes(tile_registers.shapes.row_bytes[tile]),
        data(tile_registers.rows[tile]) {
    fault_if(rows == 0, "#UD: the tile is not configured");
  }

  // Calls move(row) from where an interrupted load or store would go on.
  template <class Move>
  void for_rows_left(Move move) const {
    std::uint8_t& next = tile_registers.shapes.start_row;
    fault_if(bytes % 4 != 0 || next >= rows, "#UD: the tile can't be loaded or stored");
    for (; next < rows; ++next) move(next);
    next = 0;
  }

  int rows, bytes;
  Words* data;
};

template <int kTile>
void tilezero() {
  std::fill_n(TileRegister(kTile).data, kMostTileRows, Words{});
  tile_registers.shapes.start_row = 0;
}

template <int kTile>
void tileloadd(const void* first, Index stride) {
  const TileRegister tile(kTile);
  tile.for_rows_left([&](int row) {
    std::memcpy(tile.data + row, static_cast<const char*>(first) + row * stride, tile.bytes);
  });
}

template <int kTile>
void tilestored(void* first, Index stride) {
  const TileRegister tile(kTile);
  tile.for_rows_left([&](int row) {
    std::memcpy(static_cast<char*>(first) + row * stride, tile.data + row, tile.bytes);
  });
}

[[gnu::noinline]] inline void multiply_registers(TileRegister sums, TileRegister a,
                                                 TileRegister b) {
  fault_if(sums.data == a.data || sums.data == b.data || a.data == b.data,
           "#UD: a tile is named twice");
  fault_if(
      sums.rows != a.rows || sums.bytes != b.bytes || a.bytes != 4 * b.rows || b.bytes % 4 != 0,
      "#UD: the shapes of the tiles don't match");
  for (int row = 0; row < sums.rows; ++row) {
    Floats firsts{}, seconds{};
    for (int k = 0; k < b.rows; ++k) {
      const Words pair = Words{} + a.data[row][k];
      firsts = add_products(firsts, pair, b.data[k], 0);
      seconds = add_products(seconds, pair, b.data[k], 1);
    }
    const Floats total = flushed(flushed(from_bits(sums.data[row])) + flushed(firsts + seconds));
    std::memcpy(sums.data + row, &total, sums.bytes);
  }
  tile_registers.shapes.start_row = 0;
}

template <int kSums, int kA, int kB>
void tdpbf16ps() {
  multiply_registers(TileRegister(kSums), TileRegister(kA), TileRegister(kB));
}

}  // namespace tileconv::cpu::TILECONV_TARGET
