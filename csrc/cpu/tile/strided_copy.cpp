#include "cpu/tile/strided_copy.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

namespace tileconv::cpu {
namespace {

// The axes that are longer than one, from the tensor's smallest stride up, so that the copy walks
// through the tensor in order. The tile is in cache either way.
class LoopNest {
 public:
  explicit LoopNest(const TransferAxes& given) {
    for (const TransferAxis& axis : given) {
      if (axis.size == 1) continue;
      int at = count_++;
      for (; at > 0 && std::abs(axes_[at - 1].tensor) >= std::abs(axis.tensor); --at) {
        axes_[at] = axes_[at - 1];
      }
      axes_[at] = axis;
    }
    merge_neighbours();
  }

  const TransferAxis& operator[](int i) const { return axes_[i]; }
  int count() const { return count_; }

  int find_contiguous(Index TransferAxis::* side) const {
    for (int i = 0; i < count_; ++i) {
      if (axes_[i].*side == 1) return i;
    }
    return -1;
  }

  void move_innermost(int i) {
    std::rotate(axes_.begin(), axes_.begin() + i, axes_.begin() + i + 1);
  }

 private:
  void merge_neighbours() {
    int kept = std::min(count_, 1);
    for (int i = 1; i < count_; ++i) {
      TransferAxis& inner = axes_[kept - 1];
      if (axes_[i].tensor == inner.tensor * inner.size &&
          axes_[i].tile == inner.tile * inner.size) {
        inner.size *= axes_[i].size;
      } else {
        axes_[kept++] = axes_[i];
      }
    }
    count_ = kept;
  }

  TransferAxes axes_;  // NOLINT(cppcoreguidelines-pro-type-member-init): `count_` are in use.
  int count_ = 0;
};

// Moves the axes that the kernel needs to the inside.
CopyKernel choose_kernel(LoopNest& nest, Direction direction, const CopyKernels& choices,
                         Index lanes) {
  const bool loading = direction == Direction::load;
  const auto from = loading ? &TransferAxis::tensor : &TransferAxis::tile;
  const auto to = loading ? &TransferAxis::tile : &TransferAxis::tensor;
  const int in_to = nest.find_contiguous(to);
  // A source that overlaps itself may have several contiguous axes.
  const int in_from = in_to >= 0 && nest[in_to].*from == 1 ? in_to : nest.find_contiguous(from);
  if (in_from >= 0 && in_to >= 0) {
    // A vector that is a quarter full moves no more than single elements do.
    const Index from_lanes = std::min(nest[in_from].size, lanes);
    const Index to_lanes = std::min(nest[in_to].size, lanes);
    if (in_from == in_to && 4 * from_lanes > lanes) {
      nest.move_innermost(in_from);
      return choices.rows;
    }
    const auto interleaves = [&](int narrow, int wide, Index TransferAxis::* side) {
      const auto ways = static_cast<std::uint64_t>(nest[narrow].size);
      return nest[narrow].size < lanes && std::has_single_bit(ways) &&
             nest[wide].*side == nest[narrow].size;
    };
    if (in_from != in_to &&
        (4 * from_lanes * to_lanes > lanes * lanes || interleaves(in_from, in_to, from) ||
         interleaves(in_to, in_from, to))) {
      nest.move_innermost(in_to);
      nest.move_innermost(nest.find_contiguous(from));
      return choices.transposed;
    }
  }
  // A short inner loop would be all overhead.
  constexpr Index kShortLoop = 6;
  for (int i = 0; i < nest.count(); ++i) {
    if (nest[i].size < kShortLoop) continue;
    nest.move_innermost(i);
    break;
  }
  return choices.scattered;
}

// Loops over the axes from `level` down that the kernel doesn't take.
template <class Leaf>
void walk_outer(const LoopNest& nest, int level, Address tensor, Address tile, const Leaf& leaf) {
  if (level < kCopyAxes) return leaf(tensor, tile);
  const TransferAxis& axis = nest[level];
  for (Index i = 0; i < axis.size; ++i) {
    walk_outer(nest, level - 1, tensor + i * axis.tensor, tile + i * axis.tile, leaf);
  }
}

}  // namespace

void strided_copy(const Kernels& kernels, Direction direction, Address tensor, Address tile,
                  const TransferAxes& axes, Traffic traffic) {
  const bool loading = direction == Direction::load;
  const CopyKernels& choices =
      (loading ? kernels.load : kernels.store)[static_cast<int>(tensor.dtype)];
  LoopNest nest(axes);
  const CopyKernel kernel = choose_kernel(nest, direction, choices, kernels.lanes);
  std::array<CopyAxis, kCopyAxes> inner;
  for (int i = 0; i < std::min(kCopyAxes, nest.count()); ++i) {
    const auto [size, in_tensor, in_tile] = nest[i];
    inner[kCopyAxes - 1 - i] =
        loading ? CopyAxis{size, in_tensor, in_tile} : CopyAxis{size, in_tile, in_tensor};
  }
  walk_outer(nest, nest.count() - 1, tensor, tile, [&](Address in_tensor, Address in_tile) {
    kernel((loading ? in_tensor : in_tile).data, (loading ? in_tile : in_tensor).data, inner.data(),
           traffic);
  });
}

}  // namespace tileconv::cpu
