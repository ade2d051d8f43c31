#include "cpu/plan/fill.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

namespace tileconv::cpu {
namespace {

constexpr Index kPatternBytes = 16 << 10;  // What is repeated stays in L1.
constexpr double kCyclesPerByte = 0.15;

struct FillAxis {
  Index size, stride, bias_stride;
};

// The axes come outermost first. Returns how many elements it filled if they are contiguous, or 0.
Index fill_box(std::span<const FillAxis> axes, Index count, Address to, Address bias) {
  const Index bytes = element_bytes(to.dtype);
  const FillAxis& axis = axes[0];
  const auto fill_one = [&](Index i) -> Index {
    const Address first = to + i * axis.stride;
    const Address value = bias + i * axis.bias_stride;
    if (axes.size() > 1) return fill_box(axes.subspan(1), axes[1].size, first, value);
    std::memcpy(first.data, value.data, bytes);
    return 1;
  };
  const bool contiguous = fill_one(0) == axis.stride;
  const Index most = std::max<Index>(1, kPatternBytes / bytes / std::max<Index>(1, axis.stride));
  for (Index done = 1, more = 1; done < count; done += more) {
    if (contiguous && axis.bias_stride == 0) {
      more = std::min({done, most, count - done});
      std::memcpy((to + done * axis.stride).data, to.data, more * axis.stride * bytes);
    } else {
      fill_one(done);
    }
  }
  return contiguous ? count * axis.stride : 0;
}

}  // namespace

double fill_cycles(const TensorLayout& tensor) {
  return static_cast<double>(tensor.elements()) * static_cast<double>(element_bytes(tensor.dtype)) *
         kCyclesPerByte;
}

void fill(const View& view, Address bias, Team team) {
  if (!view.data || view.elements() == 0) return;
  const double zero = 0;  // In every type.
  const Index bias_stride = bias ? 1 : 0;
  if (!bias) bias = {&zero, view.dtype};
  std::vector<FillAxis> axes = {{view.groups, view.group_stride, view.channels * bias_stride},
                                {view.channels, view.channel_stride, bias_stride}};
  for (int a = 0; a < kCoordinates; ++a) axes.push_back({view.size[a], view.stride[a], 0});
  std::erase_if(axes, [](const FillAxis& axis) { return axis.size == 1; });
  if (axes.empty()) axes.push_back({1, 1, 0});
  std::ranges::sort(axes, std::ranges::greater{}, &FillAxis::stride);
  team = team.for_work(fill_cycles(view));
  const Index tasks = std::min<Index>(team.working, axes[0].size);
  for_each_task(tasks, team, [&](Index task) {
    const Range range = even_piece(axes[0].size, tasks, task);
    fill_box(axes, range.size, view.data + range.begin * axes[0].stride,
             bias + range.begin * axes[0].bias_stride);
  });
}

}  // namespace tileconv::cpu
