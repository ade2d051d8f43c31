// Conversions from and to the stored types.
#pragma once

#include <span>
#include <vector>

#include "cpu/base/address.h"
#include "cpu/kernels/norm.h"

namespace tileconv::cpu {

// Parameters and their gradients pass through double. A null `from` gives `otherwise`, and a null
// `to` is skipped.
std::vector<double> read_values(Address from, Index count, double otherwise = 0, Index step = 1);
void write_values(std::span<const double> values, Address to);

// Of a matrix with rows of this length, in order.
std::vector<double> sum_of_rows(const std::vector<double>& matrix, Index length);

// Rows of a tensor, as the kernels can take them: in place if they have the compute type, and
// else in a buffer.
struct StagedRows {
  const Kernels& kernels;
  Address first;  // If it is null, so are the rows.
  Index stride, rows, length;
  Address buffer;

  Rows place() const;
  Rows load(Prefetch* prefetch = nullptr) const;
  void store() const;
};

}  // namespace tileconv::cpu
