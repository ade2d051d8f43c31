#include "cpu/tile/prefetch.h"

#include <algorithm>
#include <array>
#include <cstdint>

namespace tileconv::cpu {
namespace {

// A tensor this small is in L2 already, or soon will be.
constexpr Index kCachedBytes = 256 << 10;
// More would push the tiles that are in use out of L2.
constexpr Index kMostLines = 8192;

struct Stretch {
  Index count, stride;  // In bytes.
};

// Calls visit(first, row) for each innermost row of the axes before `end`.
template <class Visit>
void walk(const Stretch* outermost, const Stretch* end, std::uintptr_t first, const Visit& visit) {
  if (end - outermost <= 1) return visit(first, outermost == end ? Stretch{1, 0} : *outermost);
  for (Index i = 0; i < outermost->count; ++i) {
    walk(outermost + 1, end, first + i * outermost->stride, visit);
  }
}

}  // namespace

void PrefetchQueue::add(const View& view, const Region& region) {
  const Index size = element_bytes(view.dtype);
  if (view.elements() * size <= kCachedBytes) return;
  Address first = view.data + region.groups.begin * view.group_stride +
                  region.channels.begin * view.channel_stride;
  std::array<Stretch, 2 + kCoordinates> axes = {
      {{region.groups.size, view.group_stride * size},
       {region.channels.size, view.channel_stride * size}}};
  for (int a = 0; a < kCoordinates; ++a) {
    const Run run = clip(region.runs[a], view.size[a]);
    if (run.count == 0) return;
    first = first + run.first * view.stride[a];
    axes[2 + a] = {run.count, run.count > 1 ? run.step * view.stride[a] * size : 0};
  }
  if (std::ranges::any_of(axes, [](Stretch axis) { return axis.count == 0 || axis.stride < 0; }))
    return;
  for (Stretch& axis : axes) axis.stride = axis.count > 1 ? axis.stride : 0;
  std::ranges::sort(axes, std::ranges::greater{}, &Stretch::stride);
  // The inner axes that leave no whole line out make one run of bytes.
  Index bytes = size;
  const Stretch* end = axes.data() + axes.size();
  for (; end != axes.data() && end[-1].stride < bytes + kCacheLine; --end) {
    bytes += (end[-1].count - 1) * end[-1].stride;
  }
  bytes = std::min(bytes, (kMostLines - lines_) * kCacheLine);
  walk(axes.data(), end, reinterpret_cast<std::uintptr_t>(first.data),
       [&](std::uintptr_t run, Stretch row) {
         if (lines_ >= kMostLines) return;
         const bool aligned = (run | row.stride) % kCacheLine == 0;
         const Index lines = ceil_div(bytes, kCacheLine) + (aligned ? 0 : 1);
         if (lines_ + row.count * lines > kMostLines)
           row.count = ceil_div(kMostLines - lines_, lines);
         runs_.push_back({run - run % kCacheLine, run + bytes, bytes, row.stride, row.count});
         lines_ += row.count * lines;
       });
}

void PrefetchQueue::add(Address first, Index elements) {
  const auto begin = reinterpret_cast<std::uintptr_t>(first.data);
  const Index bytes =
      std::min(elements * element_bytes(first.dtype), (kMostLines - lines_) * kCacheLine);
  if (bytes <= 0) return;
  runs_.push_back({begin - begin % kCacheLine, begin + bytes, bytes, 0, 1});
  lines_ += ceil_div(bytes, kCacheLine);
}

Prefetch* PrefetchQueue::spread_over(Index fmas) {
  if (runs_.empty()) return nullptr;
  prefetch_ = {runs_.data(), runs_.data() + runs_.size(),
               ceil_div(lines_ * kPrefetchPeriod, std::max<Index>(1, fmas))};
  return &prefetch_;
}

}  // namespace tileconv::cpu
