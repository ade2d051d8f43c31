// The inputs that a tile of outputs reads, and where each lies in the staged tile.
//
// Along an axis, a halo is a few runs of the input, laid end to end. Taps whose inputs overlap
// share a run, so its size is bounded by the outputs times the taps, whatever the dilation and
// stride.
#pragma once

#include <array>
#include <vector>

#include "cpu/driver/correlation.h"

namespace tileconv::cpu {

class AxisHalo {
 public:
  AxisHalo() = default;
  // With `adjacent`, neighbouring outputs read neighbouring positions, even across a stride.
  AxisHalo(const PhasedAxis& axis, Index outputs, bool adjacent);
  static Index size_at_most(const PhasedAxis& axis, Index outputs, bool adjacent);

  Index size() const { return size_; }
  Index advance() const { return stride_ / step_; }  // From one output's inputs to the next one's.
  Index locate(Index shift) const;                   // Where the first output reads this tap.

  template <class Visit>
  void for_each_run(Range outputs, Visit visit) const {
    const Index length = (outputs.size - 1) * advance() + 1;
    for (const Segment& segment : segments_) {
      const Index first = outputs.begin * stride_ + segment.first * step_ + segment.residue;
      visit(Run{first, length + segment.last - segment.first, step_, segment.at});
    }
  }

 private:
  // The shifts residue + i * step, for i from first to last.
  struct Segment {
    Index residue, first, last, at;
    auto operator<=>(const Segment&) const = default;
  };
  Segment segment_of(Index shift) const;

  Index stride_ = 1;
  Index step_ = 1;  // Between the inputs that are staged: 1, or the stride.
  Index size_ = 1;
  std::vector<Segment> segments_;
};

class Halo {
 public:
  Halo() = default;
  Halo(const Correlation& correlation, const Coordinates& outputs, bool adjacent);
  static Coordinates size_at_most(const Correlation& correlation, const Coordinates& outputs,
                                  bool adjacent);
  // Whether each halo is one box of the input as it is, without gaps or padding.
  static bool lies_in_input(const Correlation& correlation);

  Coordinates size() const { return {batch_, axes_[0].size(), axes_[1].size(), axes_[2].size()}; }
  Coordinates advance() const {
    return {1, axes_[0].advance(), axes_[1].advance(), axes_[2].advance()};
  }

  // The offsets of each tap of a phase: `a` in the staged input and `b` in the weights.
  std::vector<Step> tap_offsets(const Correlation& correlation, const Coordinates& phase,
                                const TileLayout& input, const TileLayout& weights) const;

  // Calls visit(region) for the regions of the input that a box of outputs reads.
  template <class Visit>
  void for_each_region(Range groups, Range channels, const Box& outputs, Visit visit) const {
    Region region = box_region(groups, channels, outputs);
    const auto for_each_run = [&](int a, const auto& inner) {
      axes_[a].for_each_run({outputs.origin[a + 1], outputs.size[a + 1]}, [&](const Run& run) {
        region.runs[a + 1] = run;
        inner();
      });
    };
    for_each_run(0, [&] { for_each_run(1, [&] { for_each_run(2, [&] { visit(region); }); }); });
  }

 private:
  Index batch_ = 1;
  std::array<AxisHalo, kAxes> axes_;
};

// Fills `offsets` with each position of a box in two tiles, which it crosses by these strides. With
// `lanes` above one, fills it with vectors along the width that cover the box. Unless they divide
// the width, they run on into the next row, so the two tiles must then have the same strides.
template <class Pair>
void list_positions(const Coordinates& size, const Coordinates& first, const Coordinates& second,
                    Index lanes, std::vector<Pair>& offsets) {
  const Index width = size[kWidth];
  const bool run_on = width % lanes != 0;
  offsets.resize(size[0] * size[1] * size[2] * ceil_div(width, lanes));
  Pair* next = offsets.data();
  Index covered = 0;
  for_each_position({size[0], size[1], size[2], 1}, [&](const Coordinates& row) {
    const Index in_first = dot(row, first);
    const Index in_second = dot(row, second);
    Index w = run_on ? std::max<Index>(0, covered - in_second) : 0;
    for (; w < width; w += lanes) {
      *next++ = {in_first + w * first[kWidth], in_second + w * second[kWidth]};
    }
    covered = in_second + w;
  });
  offsets.resize(next - offsets.data());
}

}  // namespace tileconv::cpu
