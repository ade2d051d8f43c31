// ldmatrix and mma.sync, with the fragment layouts of the PTX ISA manual, in its own terms.
#pragma once

#include <cstdint>

#include "machine.h"

namespace tileconv::emulator {

struct LoadOperands {
  std::uint32_t* registers;
  const void* row;
  bool transposed;
};

struct MultiplyOperands {
  DType dtype;  // float32 stands for TF32.
  float* c;
  const std::uint32_t* a;
  std::uint32_t b[2];
};

// Each lane's operands are the struct above.
void load_matrices(const WarpOperands& lanes);
void multiply_matrices(const WarpOperands& lanes);

}  // namespace tileconv::emulator
