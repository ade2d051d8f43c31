// Moves tiles of a patch matrix between global and shared memory. Layout matters here alone.
//
// A tile is always rows of chunks. If a chunk is one aligned run in the tensor, as in
// channels_last, neighbouring lanes take the chunks of a row, with cp.async. Otherwise they take
// neighbouring rows, which are neighbours in a contiguous tensor, and gather a channel at a time in
// registers.
//
// An element's address is the sum of a part from its row and a part from its column. Each part is
// worked out once, in 64 bits, and kept in a table in shared memory.
#pragma once

#include "cuda/chunks.h"
#include "cuda/gemm_plan.h"

namespace tileconv::cuda {

template <class T, int kRowCount, int kChunkCount>
struct Tile {
  using Element = T;
  static constexpr int kRows = kRowCount;
  static constexpr int kChunks = kChunkCount;
  static constexpr int kTurns = (kRows * kChunks + kGemmThreads - 1) / kGemmThreads;
  // Shared memory serves eight chunks at once, if they differ modulo 8. With an odd pitch, those of
  // eight neighbouring rows do.
  static constexpr int kPitch = kChunks + 1;
  Chunk<T> at[kRows][kPitch];

  TILECONV_DEVICE T* element(unsigned row, unsigned column) {
    return reinterpret_cast<T*>(at[row]) + column;
  }

  // If neighbouring lanes go along the rows, a thread keeps to one chunk of every so many rows.
  static constexpr int kRowsPerTurn = kGemmThreads / kChunks;
  static TILECONV_DEVICE unsigned my_chunk() { return thread_index() % kChunks; }
  static TILECONV_DEVICE unsigned my_first_row() {
    const unsigned row = thread_index() / kChunks;
    // Eight lanes span several short rows, which keep apart if they are kChunks rows apart.
    constexpr unsigned kSpanned = kChunks >= 8 ? 1 : 8 / kChunks;
    return kSpanned == 1 ? row : row / 8 * 8 + row % kSpanned * kChunks + row % 8 / kSpanned;
  }
  static TILECONV_DEVICE bool has_my_chunks() {
    return kRows * kChunks >= kGemmThreads || thread_index() < kRows * kChunks;
  }

  // Calls visit(turn, row, chunk) for each chunk that this thread moves.
  template <bool kAlongRows, class Visitor>
  static TILECONV_DEVICE void for_my_chunks(Visitor visit) {
    if (!has_my_chunks()) return;
    TILECONV_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      if constexpr (kAlongRows) {
        visit(turn, my_first_row() + turn * kRowsPerTurn, my_chunk());
      } else {
        const unsigned item = thread_index() + turn * kGemmThreads;
        visit(turn, item % kRows, item / kRows);
      }
    }
  }
};

// A row's or a column's part of an address, and of a position in the input.
struct Site {
  Offset offset;
  Index position[kAxes];
  int channels;  // That exist in a chunk here; 0 beyond the matrix.
};

template <int kCount>
class SiteTable {
 public:
  TILECONV_DEVICE void store(unsigned i, const Site& site) {
    store_shared(front_ + i, {{static_cast<Index>(site.offset), site.position[2]}});
    store_shared(back_ + i, {{site.position[1], site.position[0] * 16 + site.channels}});
  }

  TILECONV_DEVICE Site load(unsigned i) const {
    const Pack<Index, 2> front = load_shared(front_ + i);
    const Pack<Index, 2> back = load_shared(back_ + i);
    return {static_cast<Offset>(front.at[0]),
            {back.at[1] >> 4, back.at[0], front.at[1]},
            static_cast<int>(back.at[1] & 15)};
  }

 private:
  // Two arrays of chunks, so that neighbouring lanes read neighbouring banks.
  Pack<Index, 2> front_[kCount];
  Pack<Index, 2> back_[kCount];
};

template <class T>
TILECONV_DEVICE Site row_site(const Patches& patches, Index row) {
  Site site{0, {}, row < patches.rows ? kChunkSize<T> : 0};
  TILECONV_UNROLL
  for (int a = kAxes - 1; a >= 0; --a) {
    site.position[a] = patches.outputs[a].take_digit(row) * patches.stride[a] - patches.pad[a];
    site.offset += static_cast<Offset>(site.position[a]) * patches.strides.space[a];
  }
  site.offset += static_cast<Offset>(row) * patches.strides.batch;
  return site;
}

template <class T>
TILECONV_DEVICE Site column_site(const Patches& patches, Index group, Index chunk) {
  const bool exists = chunk < patches.chunks;
  const Index channel = patches.chunks_per_tap.take_digit(chunk) * kChunkSize<T>;
  const Index left = exists ? patches.channels - channel : 0;
  Site site{static_cast<Offset>(group * patches.channels + channel) * patches.strides.channel,
            {},
            left < kChunkSize<T> ? static_cast<int>(left) : kChunkSize<T>};
  TILECONV_UNROLL
  for (int a = kAxes - 1; a >= 0; --a) {
    site.position[a] = patches.kernel[a].take_digit(chunk) * patches.dilation[a];
    site.offset += static_cast<Offset>(site.position[a]) * patches.strides.space[a];
  }
  return site;
}

// The sites of up to kGemmThreads rows and chunks. A tile reads a window of them.
template <class T, int kRows, int kChunks>
struct Sites {
  SiteTable<kRows> rows;
  SiteTable<kChunks> columns;

  TILECONV_DEVICE void fill_rows(const Patches& patches, Index first) {
    const unsigned i = thread_index();
    if (i < kRows) rows.store(i, row_site<T>(patches, first + i));
  }

  TILECONV_DEVICE void fill_columns(const Patches& patches, Index group, Index first_chunk) {
    const unsigned i = thread_index();
    if (i < kChunks) columns.store(i, column_site<T>(patches, group, first_chunk + i));
  }

  // Sets `first` to a chunk's first channel. Returns how many exist: none in the padding.
  TILECONV_DEVICE int locate(const Patches& patches, unsigned row, unsigned chunk,
                             const T*& first) const {
    const Site along = rows.load(row);
    const Site across = columns.load(chunk);
    bool inside = along.channels > 0;
    TILECONV_UNROLL
    for (int a = 0; a < kAxes; ++a) {
      inside &= static_cast<Offset>(along.position[a] + across.position[a]) <
                static_cast<Offset>(patches.input[a]);
    }
    first = advance(static_cast<const T*>(patches.data), inside ? along.offset + across.offset : 0);
    return inside ? across.channels : 0;
  }
};

// Loads a tile in two halves, so that the block can multiply another one in between.
template <class TileType>
class TileLoader {
  using T = typename TileType::Element;

 public:
  template <class SitesType>
  TILECONV_DEVICE void start(const Patches& patches, const SitesType& sites, unsigned first_row,
                             unsigned first_chunk, TileType& tile) {
    if (patches.whole_chunks) {
      TileType::template for_my_chunks<true>([&](int, unsigned row, unsigned chunk) {
        const T* first;
        const int count = sites.locate(patches, first_row + row, first_chunk + chunk, first);
        copy_async(&tile.at[row][chunk], first, count > 0);
      });
    } else {
      TileType::template for_my_chunks<false>([&](int turn, unsigned row, unsigned chunk) {
        const T* first;
        const int count = sites.locate(patches, first_row + row, first_chunk + chunk, first);
        held_[turn] = gather_chunk(first, patches.strides.channel, count);
      });
    }
  }

  TILECONV_DEVICE void finish(const Patches& patches, TileType& tile) const {
    if (patches.whole_chunks) return;
    TileType::template for_my_chunks<false>([&](int turn, unsigned row, unsigned chunk) {
      store_shared(&tile.at[row][chunk], held_[turn].packed());
    });
  }

 private:
  LooseChunk<T> held_[TileType::kTurns];
};

template <class TileType, class SitesType>
TILECONV_DEVICE void store_tile(const Patches& patches, const SitesType& sites,
                                const TileType& tile) {
  using T = typename TileType::Element;
  const unsigned thread = thread_index();
  const bool whole = patches.whole_chunks;
  TILECONV_NO_UNROLL
  for (unsigned item = thread; item < TileType::kRows * TileType::kChunks; item += kGemmThreads) {
    const unsigned row = whole ? item / TileType::kChunks : item % TileType::kRows;
    const unsigned chunk = whole ? item % TileType::kChunks : item / TileType::kRows;
    const T* first;
    const int count = sites.locate(patches, row, chunk, first);
    const Chunk<T> values = load_shared(&tile.at[row][chunk]);
    if (whole) {
      scatter_chunk<kChunkSize<T>>(const_cast<T*>(first), 1, count, values);
    } else {
      scatter_chunk(const_cast<T*>(first), patches.strides.channel, count, values);
    }
  }
}

// One tile is multiplied while the next two are on their way, which covers the latency of DRAM.
inline constexpr int kBuffers = 3;
inline constexpr int kNoRefills = 0;

// The main loop of both primitives. Every kPeriod steps, `refill(step)` renews the sites that move.
// `start(step, buffer)` and `finish(buffer)` load a step's tiles, and `multiply(buffer)` uses them.
// What the block wrote to shared memory before the call is visible to all four.
template <int kPeriod, class Count, class Refill, class Start, class Multiply, class Finish>
TILECONV_DEVICE void run_pipeline(Count steps, Refill refill, Start start, Multiply multiply,
                                  Finish finish) {
  unsigned filling = 0;
  TILECONV_NO_UNROLL
  for (Count step = 0; step < steps + kBuffers - 1; ++step) {
    const unsigned oldest = filling + 1 == kBuffers ? 0 : filling + 1;
    wait_copies<kBuffers - 2>();
    barrier();  // The oldest buffer is complete, and all warps have left the one to be filled.
    if (step < steps) {
      if constexpr (kPeriod != kNoRefills) {
        if (static_cast<unsigned>(step) % kPeriod == 0) {
          refill(step);
          barrier();
        }
      }
      start(step, filling);
    }
    commit_copies();
    if (step >= kBuffers - 1) multiply(oldest);
    if (step < steps) finish(filling);
    filling = oldest;
  }
}

}  // namespace tileconv::cuda
