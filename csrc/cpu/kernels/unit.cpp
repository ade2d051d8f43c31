#include "cpu/kernels/unit.h"

#include <array>
#include <bit>
#include <cstdint>

namespace tileconv::cpu {
namespace {

// Exact up to 256.
std::uint16_t as_bfloat16(Index value) {
  return static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(static_cast<float>(value)) >> 16);
}

// A product with a short band and a short panel, whose b is transposed and interleaved on the way.
bool is_exact(const UnitKernels& unit) {
  constexpr Index kRows = 17, kColumns = 19, kDepth = kMostDepth;
  std::array<Index, (kRows + kColumns) * kDepth> values{};
  std::array<std::uint16_t, values.size()> terms{};
  for (Index i = 0; i < std::ssize(terms); ++i) {
    values[i] = i * i % 101 % 5 - 2;  // No two rows are alike.
    terms[i] = as_bfloat16(values[i]);
  }

  std::array<std::uint16_t, kDepth * kPanelWidth> panel{};
  const CopyAxis axes[kCopyAxes] = {{}, {}, {kColumns, kDepth, 1}, {kDepth, 1, kPanelWidth}};
  unit.moves->load[static_cast<int>(DType::bfloat16)].transposed(&terms[kRows * kDepth],
                                                                 panel.data(), axes, {});
  unit.interleave(panel.data(), kDepth);

  std::array<Line, kRows> rows{};
  for (Index r = 0; r < kRows; ++r) rows[r] = {r * kDepth, r * kColumns};
  std::array<std::uint16_t, kRows * kColumns> sums{};
  const Step step{};
  unit.multiply({.a = terms.data(),
                 .b = panel.data(),
                 .c = sums.data(),
                 .rows = rows.data(),
                 .row_count = kRows,
                 .row_stride = kDepth,
                 .columns = kColumns,
                 .steps = &step,
                 .step_count = 1,
                 .depth = kDepth});

  for (Index i = 0; i < std::ssize(sums); ++i) {
    const Index row = i / kColumns * kDepth, column = (kRows + i % kColumns) * kDepth;
    Index sum = 0;
    for (Index k = 0; k < kDepth; ++k) sum += values[row + k] * values[column + k];
    if (sums[i] != as_bfloat16(sum)) return false;
  }
  return true;
}

}  // namespace

bool Unit::usable() const {
  std::call_once(asked_,
                 [this] { usable_ = (grant_ == nullptr || grant_()) && is_exact(kernels); });
  return usable_;
}

}  // namespace tileconv::cpu
