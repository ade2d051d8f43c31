// Depthwise and narrow groups: a window of registers slides over a halo tile in shared memory.
//
// Neighbouring lanes take the same strip of neighbouring output channels, so their 16-byte reads
// fall in different banks for any geometry. A tap or an output that doesn't exist is skipped, and
// not multiplied by zero, so a NaN reaches only the results whose window holds it.
#pragma once

#include "cuda/depthwise_staging.h"

namespace tileconv::cuda {

template <int kCount, class S>
TILECONV_DEVICE void load_values(S* target, const S* source) {
  TILECONV_UNROLL
  for (int i = 0; i < kCount; i += kChunkSize<S>) {
    const Chunk<S> chunk = load_shared(reinterpret_cast<const Chunk<S>*>(source + i));
    TILECONV_UNROLL
    for (int j = 0; j < kChunkSize<S>; ++j) target[i + j] = chunk.at[j];
  }
}

// The inputs that one run of taps needs for one strip.
template <class S>
struct Window {
  static_assert(kStripLength == 8 && kRunLength == 8);
  S at[kStripLength + kRunLength] = {};

  TILECONV_DEVICE void load_front(const S* first) { load_values<kStripLength>(at, first); }

  // No more than the taps reach: a segment ends there.
  TILECONV_DEVICE void load_back(const S* first, int taps) {
    if (taps > 1) load_values<4>(at + 8, first + 8);
    if (taps > 5) load_values<4>(at + 12, first + 12);
  }

  TILECONV_DEVICE void slide() {
    TILECONV_UNROLL
    for (int i = 0; i < kStripLength; ++i) at[i] = at[i + kRunLength];
  }
};

// From one tap of a line to the next.
TILECONV_DEVICE Index tap_stride(const DepthwiseTiles& tiles) {
  return tiles.axes[2].phases.value() * tiles.tap_strides[2];
}

TILECONV_DEVICE Line describe_line(const DepthwiseTiles& tiles, const FirstTaps& first, int index) {
  Line line{0, 0, tiles.axes[2].taps.value()};
  int pitch = tiles.x.segment_pitch;
  TILECONV_UNROLL
  for (int a = kAxes - 1; a >= 0; --a) {
    const AxisTiles& along = tiles.axes[a];
    const int tap = a == 2 ? 0 : along.taps.take_digit(index);
    const int phase = along.phases.take_digit(index);
    const Index left = along.taps_in_all_phases + (phase < along.longer_phases) - first.at[a] - tap;
    line.tap_offset +=
        (phase + Index{first.at[a] + tap} * along.phases.value()) * tiles.tap_strides[a];
    if (a == 2) {
      line.taps = clamp_count(left, line.taps);
      line.slot = phase * pitch;
      pitch = tiles.x.row_pitch;
    } else {
      if (left <= 0) line.taps = 0;
      line.slot += (phase * along.span.value() + tap) * pitch;
      pitch *= along.phases.value() * along.span.value();
    }
  }
  return line;
}

// A strip's index has the digits: strip of its segment, residue, height, depth.
TILECONV_DEVICE int input_slot(const DepthwiseTiles& tiles, int index) {
  const int step = tiles.strips_per_segment.take_digit(index) * kStripLength;
  const int segment = tiles.residues.take_digit(index) * tiles.axes[2].phases.value();
  const AxisTiles& height = tiles.axes[1];
  const int row = height.steps.take_digit(index);
  return (index * height.phases.value() * height.span.value() + row) * tiles.x.row_pitch +
         segment * tiles.x.segment_pitch + step;
}

TILECONV_DEVICE int output_slot(const DepthwiseTiles& tiles, int index) {
  const int step = tiles.strips_per_segment.take_digit(index) * kStripLength;
  const int segment = tiles.residues.take_digit(index);
  return index * tiles.y.row_pitch + segment * tiles.y.segment_pitch + step;
}

// A thread's place in its block.
struct Seat {
  int lane;  // Its output channel.
  int slot;
  int first_input;  // The first channel of its group.
  bool has_channel;
};

TILECONV_DEVICE Seat take_seat(const DepthwiseTiles& tiles, const Groups& groups) {
  int slot = thread_index();
  const int lane = tiles.lanes.take_digit(slot);
  int group = lane;
  tiles.out_channels.take_digit(group);
  return {lane, slot, group * tiles.in_channels.value(), group < groups.count};
}

}  // namespace tileconv::cuda
