#include "cpu/norm/values.h"

#include <algorithm>

#include "cpu/kernels/isa.h"

namespace tileconv::cpu {
namespace {

template <class T>
std::vector<double> widened(const void* first, Index count, Index step) {
  std::vector<double> values(count);
  for (Index i = 0; i < count; ++i) values[i] = static_cast<const T*>(first)[i * step];
  return values;
}

}  // namespace

std::vector<double> read_values(Address from, Index count, double otherwise, Index step) {
  if (!from) return std::vector(count, otherwise);
  if (from.dtype == DType::float64) return widened<double>(from.data, count, step);
  if (from.dtype == DType::float32) return widened<float>(from.data, count, step);
  std::vector<float> buffer(count);
  const CopyKernels& load = kernels_for("", from.dtype).load[static_cast<int>(from.dtype)];
  const CopyAxis axes[kCopyAxes] = {{}, {}, {}, {count, step, 1}};
  (step == 1 ? load.rows : load.scattered)(from.data, buffer.data(), axes, {});
  return widened<float>(buffer.data(), count, 1);
}

void write_values(std::span<const double> values, Address to) {
  if (!to) return;
  if (to.dtype == DType::float64) {
    std::ranges::copy(values, reinterpret_cast<double*>(to.data));
    return;
  }
  std::vector<float> buffer(to.dtype == DType::float32 ? 0 : values.size());
  const StagedRows row{kernels_for("", to.dtype),      to, 0, 1, std::ssize(values),
                       {buffer.data(), DType::float32}};
  std::ranges::transform(values, static_cast<float*>(row.place().data),
                         [](double value) { return static_cast<float>(value); });
  row.store();
}

std::vector<double> sum_of_rows(const std::vector<double>& matrix, Index length) {
  std::vector<double> sums(length);
  for (Index first = 0; first < std::ssize(matrix); first += length) {
    for (Index i = 0; i < length; ++i) sums[i] += matrix[first + i];
  }
  return sums;
}

Rows StagedRows::place() const {
  if (!first) return {};
  return first.dtype == kernels.dtype ? Rows{first.data, stride} : Rows{buffer.data, length};
}

Rows StagedRows::load(Prefetch* prefetch) const {
  if (first && first.dtype != kernels.dtype) {
    const CopyAxis axes[kCopyAxes] = {{}, {rows, stride, length}, {}, {length, 1, 1}};
    kernels.load[static_cast<int>(first.dtype)].rows(first.data, buffer.data, axes, {prefetch});
  }
  return place();
}

void StagedRows::store() const {
  if (!first || first.dtype == kernels.dtype) return;
  const CopyAxis axes[kCopyAxes] = {{}, {}, {rows, length, stride}, {length, 1, 1}};
  kernels.store[static_cast<int>(first.dtype)].rows(buffer.data, first.data, axes, {});
}

}  // namespace tileconv::cpu
