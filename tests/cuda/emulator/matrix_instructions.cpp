#include "matrix_instructions.h"

#include <bit>
#include <cstring>

#include "../numbers.h"

namespace tileconv::emulator {
namespace {

using cuda::kWarpSize;

// Element i of a fragment. Two 16-bit elements share a register, the first in the low half.
float element(const std::uint32_t* registers, int i, DType dtype) {
  // TF32 has 10 bits of mantissa, and the hardware ignores the other 13.
  if (dtype == DType::float32) return std::bit_cast<float>(registers[i] & 0xffffe000U);
  return test::decode_half(static_cast<std::uint16_t>(registers[i / 2] >> (i % 2 * 16)), dtype);
}

}  // namespace

void load_matrices(const WarpOperands& lanes) {
  const auto operands = [&](int lane) { return *static_cast<const LoadOperands*>(lanes[lane]); };
  for (int m = 0; m < 4; ++m) {
    std::uint16_t matrix[8][8];
    for (int row = 0; row < 8; ++row) std::memcpy(matrix[row], operands(8 * m + row).row, 16);
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const auto at = [&](int i) -> std::uint32_t {
        return operands(lane).transposed ? matrix[i][lane / 4] : matrix[lane / 4][i];
      };
      operands(lane).registers[m] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
    }
  }
}

void multiply_matrices(const WarpOperands& lanes) {
  const auto operands = [&](int lane) { return static_cast<const MultiplyOperands*>(lanes[lane]); };
  const DType dtype = operands(0)->dtype;
  float a[16][16] = {};
  float b[16][8] = {};
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const int group = lane >> 2;
    const int thread = lane % 4;
    const MultiplyOperands& mine = *operands(lane);
    if (dtype == DType::float32) {  // "Matrix Fragments for mma.m16n8k8", .tf32
      for (int i = 0; i < 4; ++i) {
        a[i == 0 || i == 2 ? group : group + 8][i < 2 ? thread : thread + 4] =
            element(mine.a, i, dtype);
      }
      for (int i = 0; i < 2; ++i)
        b[i == 0 ? thread : thread + 4][group] = element(mine.b, i, dtype);
    } else {  // "Matrix Fragments for mma.m16n8k16 with floating point type"
      for (int i = 0; i < 8; ++i) {
        const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
        a[row][thread * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element(mine.a, i, dtype);
      }
      for (int i = 0; i < 4; ++i) {
        b[thread * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = element(mine.b, i, dtype);
      }
    }
  }
  float product[16][8] = {};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int i = 0; i < 4; ++i) {
      operands(lane)->c[i] += product[(lane >> 2) + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)];
    }
  }
}

}  // namespace tileconv::emulator
