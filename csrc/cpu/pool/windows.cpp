#include "cpu/pool/windows.h"

#include <algorithm>
#include <numeric>

namespace tileconv::cpu {
namespace {

// An output covers an input just where that input would cover it, so this serves the gradient too.
Window adaptive_window(Index result, Index results, Index sources) {
  const Index first = result * sources / results;
  return {first, ceil_div((result + 1) * sources, results) - first, 0};
}

}  // namespace

WindowAxis::WindowAxis(const Pool& pool, int axis, bool gradient)
    : pool_(pool),
      axis_(pool.axes[axis]),
      gradient_(gradient),
      is_width_(axis == kAxes - 1),
      step_(axis_.dilation / (gradient ? std::gcd(axis_.stride, axis_.dilation) : 1)) {}

Index WindowAxis::most_sources_of(Index count) const {
  if (pool_.kind == PoolKind::adaptive_average) {
    return std::min(sources(), ceil_div(count * sources(), results()) + 1);
  }
  return std::min(sources(), gradient_ ? (count + span() - 2) / axis_.stride + 1
                                       : (count - 1) * axis_.stride + span());
}

Window WindowAxis::inputs_of(Index output) const {
  if (pool_.kind == PoolKind::adaptive_average) {
    return adaptive_window(output, axis_.output, axis_.input);
  }
  const Index start = output * axis_.stride - axis_.pad;
  if (start >= 0 && start + span() <= axis_.input) return {start, axis_.kernel, 0};
  const Index tap = std::max<Index>(0, ceil_div(-start, axis_.dilation));
  const Index end = std::min(axis_.kernel, ceil_div(axis_.input - start, axis_.dilation));
  return {start + tap * axis_.dilation, std::max<Index>(0, end - tap), tap};
}

Window WindowAxis::outputs_of(Index input) const {
  if (pool_.kind == PoolKind::adaptive_average) {
    return adaptive_window(input, axis_.input, axis_.output);
  }
  const Index padded = input + axis_.pad;
  const Index last = std::min(axis_.output - 1, padded / axis_.stride);
  Index first = std::max<Index>(0, ceil_div(padded - span() + 1, axis_.stride));
  if (first > last) return {};
  if (axis_.dilation == 1) return {first, last - first + 1, padded - first * axis_.stride};
  for (const Index end = std::min(last + 1, first + step_); first < end; ++first) {
    const Index within = padded - first * axis_.stride;
    if (within % axis_.dilation == 0) {
      return {first, (last - first) / step_ + 1, within / axis_.dilation};
    }
  }
  return {};
}

Window WindowAxis::window_of(Index result) const {
  return gradient_ ? outputs_of(result) : inputs_of(result);
}

Index WindowAxis::divisor_of(Index output) const {
  if (pool_.divisor != 0) return is_width_ ? pool_.divisor : 1;
  if (pool_.kind == PoolKind::adaptive_average || !pool_.counts_padding) {
    return inputs_of(output).count;
  }
  // What ceil_mode adds beyond the padding never counts.
  return std::min(axis_.kernel, axis_.input + 2 * axis_.pad - output * axis_.stride);
}

void WindowAxis::list(Range results, WindowTable& table) const {
  table.results = results;
  table.windows.resize(results.size);
  Index begin = sources(), end = 0;
  for (Index i = 0; i < results.size; ++i) {
    const Window window = table.windows[i] = window_of(results.begin + i);
    if (window.count == 0) continue;
    begin = std::min(begin, window.first);
    end = std::max(end, window.first + (window.count - 1) * step_ + 1);
  }
  table.sources = begin < end ? Range{begin, end - begin} : Range{};
  for (Window& window : table.windows) {
    window.first = window.count > 0 ? window.first - begin : 0;
  }
  if (pool_.kind == PoolKind::maximum) return;
  const Range outputs = gradient_ ? table.sources : results;
  table.factors.resize(outputs.size);
  for (Index i = 0; i < outputs.size; ++i) {
    const auto divisor = static_cast<double>(divisor_of(outputs.begin + i));
    table.factors[i] = gradient_ ? 1 / divisor : divisor;
  }
}

}  // namespace tileconv::cpu
