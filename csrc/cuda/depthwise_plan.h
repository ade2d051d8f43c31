// Depthwise and narrow groups as plain values: the tile of a block, and its place in shared memory.
//
// Along each axis, tiles are cut so that a window slides by one whatever the stride and dilation.
// With g = gcd(stride, dilation), write
//
//   output = residue + interleave * step      interleave = dilation / g
//   tap    = phase + phases * k               phases = stride / g
//
// Then the input position depends on residue, phase and (step + k) alone. So each residue and phase
// is a plain correlation over steps, and a tile holds a segment of `span` inputs for each. A tile
// has one residue along depth and height, but several along the width, to keep accesses dense.
//
// In shared memory a tile has a plane for each channel. In channels_last a plane lies as
// [depth][height][residue][phase][segment]. Otherwise neighbouring lanes fill different segments,
// so it lies as [residue][phase][depth][height][segment], where a little padding parts their banks.
#pragma once

#include <array>
#include <optional>

#include "cuda/divisor.h"
#include "cuda/partial_sums.h"

namespace tileconv::cuda {

inline constexpr int kDepthwiseThreads = 256;
// Steps in a strip, which a thread keeps in registers, and taps in a run, which it slides over it.
inline constexpr int kStripLength = 8;
inline constexpr int kRunLength = 8;
// Two strips share each load of weights, and halve a block's fixed costs.
inline constexpr int kStripsPerThread = 2;
// Several blocks fit an H100's multiprocessor, and one fits the 64 KB of sm_75.
inline constexpr int kDepthwiseSharedBytes = 56 * 1024;
// In a group. Beyond it, the reuse of inputs across channels is worth more than a sliding window.
inline constexpr int kMaxNarrowChannels = 8;

struct AxisTiles {
  Axis axis;
  Index interleave = 1;
  Index taps_in_all_phases = 0;
  int longer_phases = 0;  // The first phases have one tap more.
  IntDivisor residue_tiles, step_tiles, tap_tiles;
  IntDivisor phases, steps, taps, span;  // Of one tile.
};

// A row's or a column's part of an address.
struct alignas(kChunkBytes) TableEntry {
  std::uint64_t offset;  // In the tensor.
  int slot;              // In a plane.
  int channels;          // That exist from here on: none in the padding.
};

// The taps of a tile that share depth, height and phase: they slide along one segment.
struct alignas(kChunkBytes) Line {
  Index tap_offset;  // Of the first, by DepthwiseTiles::tap_strides.
  int slot;
  int taps;  // That exist.
};

struct alignas(8) Strip {
  std::uint16_t input, output;  // The slots of its first ones.
  int steps;                    // That exist.
};
static_assert(kDepthwiseSharedBytes / sizeof(float) <= UINT16_MAX);

// Channels that a thread moves at one position. Where an access takes only part of a chunk of
// halves, two lanes share the chunk, so that a warp's access leaves no gaps in its sectors.
constexpr int item_channels(int chunk_size, int access) {
  return access == 1 || access == chunk_size ? chunk_size : 4;
}

// The tile of x or of y.
struct Planes {
  const void* data = nullptr;
  ActivationStrides strides;
  int group_channels = 0;
  IntDivisor rows, chunks, segment;
  int columns = 0;
  int row_pitch = 0, segment_pitch = 0;
  // A thread keeps to one of `across` places in a row, and walks `down` the rows. The chunks of
  // channels count across if `along_channels`, and otherwise down. The threads form a rectangle.
  int across = 0, down = 0;
  IntDivisor threads_across;
  int threads_down = 0;
  int pitch = 0;  // Four times an odd number: eight planes then differ in their 16-byte banks.
  int skew = 0;   // Added every eight planes, so that a warp that takes many chunks spreads out.
  int planes_at = 0, table_at = 0;  // In bytes of shared memory.
  bool along_channels = false;      // Neighbouring lanes take chunks of channels, not columns.
  int access = 1;                   // Channels that one access can move.

  constexpr int plane(int channel) const { return channel * pitch + channel / 8 * skew; }
};

struct DepthwiseTiles {
  std::array<AxisTiles, kAxes> axes;
  Planes x, y;
  Extents tap_strides{};
  Index groups = 0;
  IntDivisor group_tiles;
  int groups_per_tile = 0;
  int tap_tiles = 0;  // Of all axes together.
  IntDivisor lanes;   // Threads that take the same strips of different output channels.
  IntDivisor in_channels, out_channels;  // In a group.
  IntDivisor residues, strips_per_segment, lines;
  int strips = 0;
  int shared_bytes = 0;
  Index blocks = 0;
};

struct DepthwiseCorrelation : DepthwiseTiles {
  const void* w = nullptr;
  const void* bias = nullptr;
  Index w_group = 0, w_out = 0, w_in = 0;
  IntDivisor line_pitch;  // Weights lie as [lane][input channel][line][tap].
  int lane_pitch = 0;
  int weights_at = 0, lines_at = 0;
};

// A thread's job is one run of one line and input channel. The threads of a job share the strips.
struct DepthwiseReduction : DepthwiseTiles {
  IntDivisor runs, jobs_per_block;
  IntDivisor job_tiles;
  int jobs = 0, shares = 0;
  int strips_at = 0;
  int tiles = 0;  // Of positions, over the whole batch.
  PartialSums sums;
};

// Nothing if the groups are wide, a size is 0, the taps or tiles overflow an int, or the phases of
// one strip overflow shared memory. A unit-stride problem has a single phase, which always fits.
std::optional<DepthwiseCorrelation> plan_depthwise_correlation(const Problem& problem,
                                                               const void* x, const void* y);
std::optional<DepthwiseReduction> plan_depthwise_reduction(const Problem& problem, const void* x,
                                                           const void* y);

}  // namespace tileconv::cuda
