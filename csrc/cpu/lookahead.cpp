#include "cpu/lookahead.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/scratch.h"

namespace tileconv::cpu {
namespace {

constexpr Index kCachedBytes = 256 << 10;
// More would push the tiles that are in use out of L2.
constexpr Index kMostLines = 8192;

struct Stretch {
  Index count, stride;  // In bytes.
};

template <class Visit>
void walk(const Stretch* outermost, const Stretch* end, const std::byte* first, Visit visit) {
  if (outermost == end) return visit(first);
  for (Index i = 0; i < outermost->count; ++i) {
    walk(outermost + 1, end, first + i * outermost->stride, visit);
  }
}

}  // namespace

void Lookahead::add(const View& view, const Region& region) {
  const Index size = element_bytes(view.data.dtype);
  if (view.groups * view.channels * volume(view.size) * size <= kCachedBytes) return;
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
  std::ranges::sort(axes, std::ranges::greater{}, &Stretch::stride);
  // The inner axes that leave no whole line out make one run of bytes.
  Index bytes = size;
  const Stretch* end = axes.data() + axes.size();
  for (; end != axes.data() && (end[-1].count == 1 || end[-1].stride < bytes + kCacheLine); --end) {
    bytes += (end[-1].count - 1) * end[-1].stride;
  }
  lines_.resize(kMostLines);
  walk(axes.data(), end, first.data, [&](const std::byte* run) { add_lines(run, bytes); });
}

void Lookahead::add_lines(const std::byte* first, Index bytes) {
  const auto within = static_cast<Index>(reinterpret_cast<std::uintptr_t>(first) % kCacheLine);
  const Index lines = std::min((within + bytes + kCacheLine - 1) / kCacheLine, kMostLines - count_);
  const void** next = lines_.data() + count_;
  for (Index line = 0; line < lines; ++line) next[line] = first - within + line * kCacheLine;
  count_ += lines;
}

Prefetch* Lookahead::spread_over(Index fmas) {
  if (count_ == 0) return nullptr;
  prefetch_ = {lines_.data(), lines_.data() + count_,
               ceil_div(count_ * kPrefetchPeriod, std::max<Index>(1, fmas))};
  return &prefetch_;
}

}  // namespace tileconv::cpu
