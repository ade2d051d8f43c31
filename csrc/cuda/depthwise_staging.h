// Moves halo tiles between global memory and their planes. Layout matters here alone.
//
// A thread moves a chunk of channels at one position. In channels_last, neighbouring lanes take the
// chunks of a position; otherwise they take neighbouring columns. An address is the sum of a row's
// and a column's part, which the block first writes to a table.
#pragma once

#include "cuda/chunks.h"
#include "cuda/depthwise_plan.h"

namespace tileconv::cuda {

// Blocks hide each other's loads, but kBlocks of them must share a multiprocessor's registers.
template <class T, int kBlocks>
struct DepthwiseTraits {
  static constexpr int kThreads = kDepthwiseThreads;
  static constexpr int kResidentBlocks = sizeof(T) == 8 ? 1 : kBlocks;
  static constexpr int kMaxSharedBytes = kDepthwiseSharedBytes;
};

template <class V>
TILECONV_DEVICE V* shared_at(int bytes) {
  return reinterpret_cast<V*>(shared_memory() + bytes);
}

TILECONV_DEVICE int clamp_count(Index count, int limit) {
  if (count < 0) return 0;
  return count < limit ? static_cast<int>(count) : limit;
}

// Where a tile of positions starts.
struct Origin {
  Index image;
  Index residue[kAxes];
  Index step[kAxes];
};

TILECONV_DEVICE Origin locate_tile(const DepthwiseTiles& tiles, Index tile) {
  Origin origin;
  TILECONV_UNROLL
  for (int a = kAxes - 1; a >= 0; --a) {
    const AxisTiles& along = tiles.axes[a];
    origin.residue[a] = along.residue_tiles.take_digit(tile);
    origin.step[a] = along.step_tiles.take_digit(tile) * along.steps.value();
  }
  origin.residue[2] *= tiles.residues.value();
  origin.image = tile;
  return origin;
}

// Where a tile of taps starts, within each phase.
struct FirstTaps {
  int at[kAxes];
};

TILECONV_DEVICE FirstTaps take_tap_tile(const DepthwiseTiles& tiles, Index& index) {
  FirstTaps first;
  TILECONV_UNROLL
  for (int a = kAxes - 1; a >= 0; --a) {
    const AxisTiles& along = tiles.axes[a];
    first.at[a] = static_cast<int>(along.tap_tiles.take_digit(index)) * along.taps.value();
  }
  return first;
}

// The groups of a block.
struct Groups {
  Index first;
  int count;
};

TILECONV_DEVICE Groups take_group_tile(const DepthwiseTiles& tiles, Index& block) {
  const Index first = tiles.group_tiles.take_digit(block) * tiles.groups_per_tile;
  return {first, clamp_count(tiles.groups - first, tiles.groups_per_tile)};
}

// Fills the table of x's tile (kInput) or y's: first its rows, then its columns.
template <bool kInput>
TILECONV_DEVICE void fill_table(const DepthwiseTiles& tiles, const Origin& origin,
                                const FirstTaps& taps, const Groups& groups) {
  const Planes& planes = kInput ? tiles.x : tiles.y;
  const int rows = planes.rows.value();
  // y's entries go to the last threads, so that other warps work on x's meanwhile.
  const int thread = kInput ? thread_index() : kDepthwiseThreads - 1 - thread_index();
  TILECONV_NO_UNROLL
  for (int i = thread; i < rows + planes.columns.value(); i += kDepthwiseThreads) {
    TableEntry entry{0, 0, 1};
    const auto add_axis = [&](int a, int residue, int phase, int step) {
      const AxisTiles& along = tiles.axes[a];
      const Axis& axis = along.axis;
      const Index first_step = origin.step[a] + (kInput ? taps.at[a] : 0);
      Index position = origin.residue[a] + residue + (first_step + step) * along.interleave;
      if (kInput) position = position * axis.stride + phase * axis.dilation - axis.pad;
      entry.exists &= origin.residue[a] + residue < along.interleave && position >= 0 &&
                      position < (kInput ? axis.input : axis.output);
      entry.offset += static_cast<Offset>(position) * planes.strides.space[a];
    };
    if (i < rows) {
      int rest = i;
      TILECONV_UNROLL
      for (int a = 1; a >= 0; --a) {
        const AxisTiles& along = tiles.axes[a];
        const int step = (kInput ? along.span : along.steps).take_digit(rest);
        add_axis(a, 0, kInput ? along.phases.take_digit(rest) : 0, step);
      }
      entry.offset += origin.image * planes.strides.batch +
                      groups.first * planes.group_channels * planes.strides.channel;
      entry.slot = i * planes.columns.value();
    } else {
      // Lanes that take columns want them in the tensor's order, for whole sectors. Lanes that take
      // channels have those anyway, and the plane's order spreads them over the banks.
      const AxisTiles& along = tiles.axes[2];
      int rest = i - rows;
      int step = planes.along_channels ? planes.segment.take_digit(rest) : 0;
      const int phase = kInput ? along.phases.take_digit(rest) : 0;
      const int residue = tiles.residues.take_digit(rest);
      step += rest;
      add_axis(2, residue, phase, step);
      entry.exists &= step < along.span.value();
      entry.slot =
          (residue * (kInput ? along.phases.value() : 1) + phase) * planes.segment.value() + step;
    }
    store_shared(shared_at<TableEntry>(planes.table_at) + i, entry);
  }
}

// One chunk of channels at one position.
template <class T>
struct Item {
  T* global;
  Sum<T>* shared;
  int channels;  // That exist.
};

TILECONV_DEVICE int count_items(const Planes& planes) {
  return planes.rows.value() * planes.columns.value() * planes.chunks.value();
}

template <class T>
TILECONV_DEVICE Item<T> locate_item(const Planes& planes, const Groups& groups, int index) {
  int chunk = planes.along_channels ? planes.chunks.take_digit(index) : 0;
  const TableEntry* table = shared_at<TableEntry>(planes.table_at);
  const TableEntry column =
      load_shared(table + planes.rows.value() + planes.columns.take_digit(index));
  const TableEntry row = load_shared(table + planes.rows.take_digit(index));
  const int channel = (chunk + index) * kChunkSize<T>;
  return {advance(static_cast<T*>(const_cast<void*>(planes.data)),
                  row.offset + column.offset + channel * planes.strides.channel),
          shared_at<Sum<T>>(planes.planes_at) + planes.plane(channel) + row.slot + column.slot,
          row.exists & column.exists ? groups.count * planes.group_channels - channel : 0};
}

template <class T, int kRegisters, int kAccess>
TILECONV_DEVICE void load_items(const Planes& planes, const Groups& groups) {
  constexpr int kInFlight = kRegisters / (kAccess * sizeof(T) == 2 ? 8 : 4);
  const int items = count_items(planes);
  TILECONV_NO_UNROLL
  for (int first = thread_index(); first < items; first += kInFlight * kDepthwiseThreads) {
    LooseChunk<T, kAccess> held[kInFlight] = {};
    Sum<T>* targets[kInFlight] = {};
    TILECONV_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kDepthwiseThreads >= items) break;
      const Item<T> item = locate_item<T>(planes, groups, first + i * kDepthwiseThreads);
      held[i] = gather_chunk<kAccess>(item.global, planes.strides.channel, item.channels);
      targets[i] = item.shared;
    }
    TILECONV_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kDepthwiseThreads >= items) break;
      TILECONV_UNROLL
      for (int c = 0; c < kChunkSize<T>; ++c) {
        store_shared(targets[i] + c * planes.pitch, widen(held[i][c]));
      }
    }
  }
}

template <class T, int kAccess>
TILECONV_DEVICE void store_items(const Planes& planes, const Groups& groups) {
  TILECONV_NO_UNROLL
  for (int index = thread_index(); index < count_items(planes); index += kDepthwiseThreads) {
    const Item<T> item = locate_item<T>(planes, groups, index);
    Chunk<T> chunk;
    TILECONV_UNROLL
    for (int c = 0; c < kChunkSize<T>; ++c) {
      chunk.at[c] = narrow<T>(load_shared(item.shared + c * planes.pitch));
    }
    scatter_chunk<kAccess>(item.global, planes.strides.channel, item.channels, chunk);
  }
}

// Whatever doesn't exist becomes zero. A thread fills kRegisters with loads before it waits.
template <class T, int kRegisters, int kAccess = kChunkSize<T>>
TILECONV_DEVICE void load_planes(const Planes& planes, const Groups& groups) {
  if constexpr (kAccess > 1) {
    if (planes.access < kAccess) return load_planes<T, kRegisters, kAccess / 2>(planes, groups);
  }
  load_items<T, kRegisters, kAccess>(planes, groups);
}

template <class T, int kAccess = kChunkSize<T>>
TILECONV_DEVICE void store_planes(const Planes& planes, const Groups& groups) {
  if constexpr (kAccess > 1) {
    if (planes.access < kAccess) return store_planes<T, kAccess / 2>(planes, groups);
  }
  store_items<T, kAccess>(planes, groups);
}

}  // namespace tileconv::cuda
