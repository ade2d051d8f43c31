// Moves halo tiles between global memory and their planes. Layout matters here alone.
//
// A thread moves a chunk of channels at a time, down a column. In channels_last, neighbouring lanes
// take the chunks of a position; otherwise they take neighbouring columns. An address is the sum of
// a row's and a column's part, which the block first writes to a table.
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
  int image;
  Index residue[kAxes];
  Index step[kAxes];
};

TILECONV_DEVICE Origin locate_tile(const DepthwiseTiles& tiles, int tile) {
  Origin origin;
  TILECONV_UNROLL
  for (int a = kAxes - 1; a >= 0; --a) {
    const AxisTiles& along = tiles.axes[a];
    origin.residue[a] = along.residue_tiles.take_digit(tile);
    origin.step[a] = Index{along.step_tiles.take_digit(tile)} * along.steps.value();
  }
  origin.residue[2] *= tiles.residues.value();
  origin.image = tile;
  return origin;
}

// Where a tile of taps starts, within each phase.
struct FirstTaps {
  int at[kAxes];
};

TILECONV_DEVICE FirstTaps take_tap_tile(const DepthwiseTiles& tiles, int& index) {
  FirstTaps first;
  TILECONV_UNROLL
  for (int a = kAxes - 1; a >= 0; --a) {
    const AxisTiles& along = tiles.axes[a];
    first.at[a] = along.tap_tiles.take_digit(index) * along.taps.value();
  }
  return first;
}

// The groups of a block.
struct Groups {
  Index first;
  int count;
};

TILECONV_DEVICE Groups take_group_tile(const DepthwiseTiles& tiles, int& block) {
  const Index first = Index{tiles.group_tiles.take_digit(block)} * tiles.groups_per_tile;
  return {first, clamp_count(tiles.groups - first, tiles.groups_per_tile)};
}

// The entry of a later channel.
TILECONV_DEVICE TableEntry at_channel(const TableEntry& entry, const Planes& planes, int channel) {
  return {entry.offset + channel * planes.strides.channel, entry.slot + planes.plane(channel),
          entry.channels - channel};
}

// Fills the table of x's tile (kInput) or y's: first its rows, then its columns.
template <class T, bool kInput>
TILECONV_DEVICE void fill_table(const DepthwiseTiles& tiles, int tile, const FirstTaps& taps,
                                const Groups& groups) {
  const Planes& planes = kInput ? tiles.x : tiles.y;
  const int rows = planes.down;
  // y's entries go to the last threads, so that other warps work on x's meanwhile.
  const int thread = kInput ? thread_index() : kDepthwiseThreads - 1 - thread_index();
  TILECONV_NO_UNROLL
  for (int i = thread; i < rows + planes.columns; i += kDepthwiseThreads) {
    const Origin origin = locate_tile(tiles, tile);
    TableEntry entry{0, 0, groups.count * planes.group_channels};
    const auto add_axis = [&](int a, int residue, int phase, int step) {
      const AxisTiles& along = tiles.axes[a];
      const Axis& axis = along.axis;
      const Index first_step = origin.step[a] + (kInput ? taps.at[a] : 0);
      Index position = origin.residue[a] + residue + (first_step + step) * along.interleave;
      if (kInput) position = position * axis.stride + phase * axis.dilation - axis.pad;
      const bool exists =
          origin.residue[a] + residue < along.interleave &&
          static_cast<Offset>(position) < static_cast<Offset>(kInput ? axis.input : axis.output);
      if (!exists) entry.channels = 0;
      entry.offset += static_cast<Offset>(position) * planes.strides.space[a];
    };
    if (i < rows) {
      int chunk = i;
      int rest = planes.rows.take_digit(chunk);
      entry.slot = rest * planes.row_pitch;
      TILECONV_UNROLL
      for (int a = 1; a >= 0; --a) {
        const AxisTiles& along = tiles.axes[a];
        const int step = (kInput ? along.span : along.steps).take_digit(rest);
        add_axis(a, 0, kInput ? along.phases.take_digit(rest) : 0, step);
      }
      entry.offset += origin.image * planes.strides.batch +
                      groups.first * planes.group_channels * planes.strides.channel;
      entry = at_channel(entry, planes, chunk * kChunkSize<T>);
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
      if (step >= along.span.value()) entry.channels = 0;
      entry.slot =
          (residue * (kInput ? along.phases.value() : 1) + phase) * planes.segment_pitch + step;
    }
    store_shared(shared_at<TableEntry>(planes.table_at) + i, entry);
  }
}

// A chunk of channels at one position, or half of one: see item_channels().
template <class T>
struct Item {
  T* global;
  Sum<T>* shared;
  int channels;  // That exist.
};

template <class T>
TILECONV_DEVICE Item<T> locate_item(const Planes& planes, const TableEntry& column, int down) {
  const TableEntry row = load_shared(shared_at<TableEntry>(planes.table_at) + down);
  return {advance(static_cast<T*>(const_cast<void*>(planes.data)), row.offset + column.offset),
          shared_at<Sum<T>>(planes.planes_at) + column.slot + row.slot,
          row.channels < column.channels ? row.channels : column.channels};
}

// Calls walk(column, first row) for each place across the tile that this thread takes.
template <int kItem, class Walk>
TILECONV_DEVICE void for_my_columns(const Planes& planes, Walk walk) {
  int first_row = thread_index();
  int across = planes.threads_across.take_digit(first_row);
  if (first_row >= planes.threads_down) return;
  TILECONV_NO_UNROLL
  for (; across < planes.across; across += planes.threads_across.value()) {
    int column = across;
    const int chunk = planes.along_channels ? planes.chunks.take_digit(column) : 0;
    const TableEntry* columns = shared_at<TableEntry>(planes.table_at) + planes.down;
    walk(at_channel(load_shared(columns + column), planes, chunk * kItem), first_row);
  }
}

template <class T, int kRegisters, int kAccess>
TILECONV_DEVICE void load_items(const Planes& planes) {
  constexpr int kInFlight = kRegisters / (kAccess * sizeof(T) == 2 ? 8 : 4);
  constexpr int kItem = item_channels(kChunkSize<T>, kAccess);
  const int step = planes.threads_down;
  for_my_columns<kItem>(planes, [&](const TableEntry& column, int first) {
    TILECONV_NO_UNROLL
    for (; first < planes.down; first += kInFlight * step) {
      // Left unset, they would count as alive from one round to the next, and spill.
      LooseChunk<T, kAccess> held[kInFlight] = {};
      Sum<T>* targets[kInFlight] = {};
      TILECONV_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * step >= planes.down) break;
        const Item<T> item = locate_item<T>(planes, column, first + i * step);
        held[i] = gather_chunk<kAccess, kItem>(item.global, planes.strides.channel, item.channels);
        targets[i] = item.shared;
      }
      TILECONV_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * step >= planes.down) break;
        TILECONV_UNROLL
        for (int c = 0; c < kItem; ++c) {
          store_shared(targets[i] + c * planes.pitch, widen(held[i][c]));
        }
      }
    }
  });
}

template <class T, int kAccess>
TILECONV_DEVICE void store_items(const Planes& planes) {
  constexpr int kItem = item_channels(kChunkSize<T>, kAccess);
  for_my_columns<kItem>(planes, [&](const TableEntry& column, int row) {
    TILECONV_NO_UNROLL
    for (; row < planes.down; row += planes.threads_down) {
      const Item<T> item = locate_item<T>(planes, column, row);
      Chunk<T> chunk{};
      TILECONV_UNROLL
      for (int c = 0; c < kItem; ++c) {
        chunk.at[c] = narrow<T>(load_shared(item.shared + c * planes.pitch));
      }
      scatter_chunk<kAccess, kItem>(item.global, planes.strides.channel, item.channels, chunk);
    }
  });
}

// Whatever doesn't exist becomes zero. A thread fills kRegisters with loads before it waits.
template <class T, int kRegisters, int kAccess = kChunkSize<T>>
TILECONV_DEVICE void load_planes(const Planes& planes) {
  if constexpr (kAccess > 1) {
    if (planes.access < kAccess) return load_planes<T, kRegisters, kAccess / 2>(planes);
  }
  load_items<T, kRegisters, kAccess>(planes);
}

template <class T, int kAccess = kChunkSize<T>>
TILECONV_DEVICE void store_planes(const Planes& planes) {
  if constexpr (kAccess > 1) {
    if (planes.access < kAccess) return store_planes<T, kAccess / 2>(planes);
  }
  store_items<T, kAccess>(planes);
}

}  // namespace tileconv::cuda
