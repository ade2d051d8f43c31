// A block's product of two tiles in shared memory, summed in registers, by FMA or tensor cores.
//
// Both ways keep the sums as mma.sync does: a warp's part is a grid of 16x8 blocks, and in each,
// lane 4g + t owns rows g and g + 8 of columns 2t and 2t + 1.
#pragma once

#include <stdexcept>

#include "cuda/gemm_staging.h"

namespace tileconv::cuda {

// A variant as types and constants.
template <std::size_t kIndex>
struct GemmTraits {
  static constexpr DType kDType = kGemmVariants[kIndex].dtype;
  static constexpr bool kTensorCores = kGemmVariants[kIndex].tensor_cores;
  static constexpr int kWidth = kGemmVariants[kIndex].width;
  using Element = ElementType<kDType>;

  static constexpr int kThreads = kGemmThreads;
  // The most that leave room for the sums, the fragments and a gathered tile, without spills.
  static constexpr int kResidentBlocks = kWidth <= 16 ? 3 : 2;
};

// Calls `visitor` with the variant's GemmTraits.
template <std::size_t kIndex = 0, class Visitor>
void visit_gemm_variant(const GemmVariant& variant, Visitor visitor) {
  if constexpr (kIndex == kGemmVariants.size()) {
    throw std::logic_error("tileconv: the planner chose a kernel that isn't compiled");
  } else if (variant == kGemmVariants[kIndex]) {
    visitor(GemmTraits<kIndex>{});
  } else {
    visit_gemm_variant<kIndex + 1>(variant, visitor);
  }
}

// The sum runs along the tiles' rows, or down their columns if kTransposed.
template <class Traits, class Left, class Right, bool kTransposed>
class Product {
  using T = typename Traits::Element;
  static constexpr int kSize = kChunkSize<T>;
  static constexpr int kWarpsAcross = Traits::kWidth >= 64 ? 2 : 1;
  static constexpr int kWarpHeight = kTileHeight * kWarpsAcross * kWarpSize / kGemmThreads;
  static constexpr int kWarpWidth = Traits::kWidth / kWarpsAcross;
  static constexpr int kBlocksDown = kWarpHeight / 16;
  static constexpr int kBlocksAcross = kWarpWidth / 8;

 public:
  TILECONV_DEVICE void add(Left& left, Right& right) {
    if constexpr (Traits::kTensorCores) {
      add_by_tensor_cores(left, right);
    } else {
      add_by_fma(left, right);
    }
  }

  // For each of this thread's even columns, calls begin(column), and then for each of its rows
  // visit(row, column, sum, sum of the next column).
  template <class Begin, class Visitor>
  TILECONV_DEVICE void for_my_pairs(Begin begin, Visitor visit) const {
    TILECONV_UNROLL
    for (int j = 0; j < kBlocksAcross; ++j) {
      begin(my_column(2 * j));
      TILECONV_UNROLL
      for (int i = 0; i < 2 * kBlocksDown; ++i) {
        const auto& block = sums_[i / 2][j];
        visit(my_row(i), my_column(2 * j), block[i % 2 * 2], block[i % 2 * 2 + 1]);
      }
    }
  }

 private:
  static TILECONV_DEVICE unsigned lane() { return thread_index() % kWarpSize; }
  static TILECONV_DEVICE unsigned warp_row() {
    return thread_index() / kWarpSize / kWarpsAcross * kWarpHeight;
  }
  static TILECONV_DEVICE unsigned warp_column() {
    return thread_index() / kWarpSize % kWarpsAcross * kWarpWidth;
  }
  static TILECONV_DEVICE unsigned my_row(int i) { return warp_row() + lane() / 4 + 8 * i; }
  static TILECONV_DEVICE unsigned my_column(int j) {
    return warp_column() + lane() % 4 * 2 + j / 2 * 8 + j % 2;
  }

  // Terms of the sum that one access gives for a row or column of the result.
  static constexpr int kTerms = kTransposed ? 1 : kSize;

  template <class TileType>
  static TILECONV_DEVICE Pack<T, kTerms> load_terms(TileType& tile, unsigned line, unsigned term) {
    const T* first = kTransposed ? tile.element(term, line) : tile.element(line, term);
    return load_shared(reinterpret_cast<const Pack<T, kTerms>*>(first));
  }

  TILECONV_DEVICE void add_by_fma(Left& left, Right& right) {
    TILECONV_NO_UNROLL
    for (int chunk = 0; chunk < kStepChunks; ++chunk) {
      TILECONV_UNROLL
      for (int part = 0; part < kSize; part += kTerms) {
        const int term = chunk * kSize + part;
        Pack<T, kTerms> across[2 * kBlocksAcross];
        TILECONV_UNROLL
        for (int j = 0; j < 2 * kBlocksAcross; ++j)
          across[j] = load_terms(right, my_column(j), term);
        TILECONV_UNROLL
        for (int i = 0; i < 2 * kBlocksDown; ++i) {
          const Pack<T, kTerms> down = load_terms(left, my_row(i), term);
          TILECONV_UNROLL
          for (int k = 0; k < kTerms; ++k) {
            TILECONV_UNROLL
            for (int j = 0; j < 2 * kBlocksAcross; ++j) {
              sums_[i / 2][j / 2][i % 2 * 2 + j % 2] += widen(down.at[k]) * widen(across[j].at[k]);
            }
          }
        }
      }
    }
  }

  // Of a fragment's four matrices.
  template <bool kLeft>
  static constexpr unsigned line_of(unsigned matrix) {
    return (kLeft ? matrix % 2 : matrix / 2) * 8;
  }
  template <bool kLeft>
  static constexpr unsigned half_of(unsigned matrix) {
    return kLeft ? matrix / 2 : matrix % 2;
  }

  // What this lane reads of the warp's first fragment, in bytes from the start of the tile.
  template <bool kLeft, class TileType>
  static TILECONV_DEVICE int locate_my_row(unsigned first) {
    if constexpr (!Traits::kTensorCores) return 0;
    const unsigned line = first + line_of<kLeft>(lane() / 8);
    const unsigned term = half_of<kLeft>(lane() / 8) * kSize;
    const auto at = [](unsigned row, unsigned column) {
      return pinned<int>(row * TileType::kPitch * kChunkBytes + column * sizeof(T));
    };
    if constexpr (!kTransposed) return at(line + lane() % 8, term);
    return sizeof(T) == 2 ? at(term + lane() % 8, line) : at(lane() % 4 * 2, first + lane() / 4);
  }

  // 16 of the warp's rows (kLeft) or columns of the result from `first` on, by two chunks of the
  // sum: the A of one mma, or the B of two.
  template <bool kLeft, class TileType>
  TILECONV_DEVICE void load_fragment(std::uint32_t (&fragment)[4], TileType& tile, unsigned first,
                                     unsigned first_chunk) const {
    const auto mine = [&](unsigned line, unsigned term) {
      const T* corner = kTransposed ? tile.element(term, line) : tile.element(line, term);
      return reinterpret_cast<const std::byte*>(corner) + (kLeft ? left_at_ : right_at_);
    };
    if constexpr (!kTransposed || sizeof(T) == 2) {
      load_matrices<kTransposed>(fragment, mine(first, first_chunk * kSize));
    } else {
      // ldmatrix can't transpose 32-bit words. The order of a sum is free, so lane 4g + t takes
      // terms 2t and 2t + 1 of both factors, not t and t + 4: those lie in 32 different banks.
      TILECONV_UNROLL
      for (int matrix = 0; matrix < 4; ++matrix) {
        fragment[matrix] = load_shared(reinterpret_cast<const std::uint32_t*>(
            mine(first + line_of<kLeft>(matrix), first_chunk * kSize + half_of<kLeft>(matrix))));
      }
    }
    if constexpr (sizeof(T) == 4) {
      TILECONV_UNROLL
      for (int matrix = 0; matrix < 4; ++matrix) fragment[matrix] = round_to_tf32(fragment[matrix]);
    }
  }

  TILECONV_DEVICE void add_by_tensor_cores(Left& left, Right& right) {
    TILECONV_UNROLL
    for (int chunk = 0; chunk < kStepChunks; chunk += 2) {
      std::uint32_t down[kBlocksDown][4];
      TILECONV_UNROLL
      for (int i = 0; i < kBlocksDown; ++i) {
        load_fragment<true>(down[i], left, 16 * i, chunk);
      }
      TILECONV_UNROLL
      for (int j = 0; j < kBlocksAcross; j += 2) {
        std::uint32_t across[4];
        load_fragment<false>(across, right, 8 * j, chunk);
        TILECONV_UNROLL
        for (int i = 0; i < kBlocksDown; ++i) {
          multiply_matrices<T>(sums_[i][j], down[i], across[0], across[1]);
          multiply_matrices<T>(sums_[i][j + 1], down[i], across[2], across[3]);
        }
      }
    }
  }

  const int left_at_ = locate_my_row<true, Left>(warp_row());
  const int right_at_ = locate_my_row<false, Right>(warp_column());
  Sum<T> sums_[kBlocksDown][kBlocksAcross][4] = {};
};

}  // namespace tileconv::cuda
