// What follows a convolution in a frozen model: result = activation(result + residual). A driver
// applies it to each part of the result while that is still in the cache.
//
// The result has the compute type and its channels side by side. The residual has its strides.
#pragma once

#include <optional>

#include "cpu/kernels/norm.h"
#include "cpu/runtime/threads.h"
#include "cpu/tile/tile.h"

namespace tileconv::cpu {

class Epilogue {
 public:
  // `residual` may be null.
  Epilogue(const Kernels& kernels, Activation activation, const void* residual);

  bool empty() const { return !residual_ && activation_.kind == ActivationKind::none; }

  // Positions outside the result are skipped.
  void apply(const View& result, const Region& region) const;
  void apply(const View& result, Team team) const;
  // To rows that begin `offset` elements into the result.
  void apply(Address result, Index offset, Index rows, Index length, Index stride) const;

  // As much as a leaf kernel can do in its registers, for results from `offset` on.
  Finish in_registers(const void* bias, Index offset) const;
  // What is left after that.
  Epilogue remainder() const;

 private:
  std::optional<Bounds> bounds() const;

  const NormKernels* kernels_;
  Activation activation_;
  Address residual_;
};

}  // namespace tileconv::cpu
