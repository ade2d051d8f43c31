// A step of a norm that a convolution takes tile by tile, as it reads a tensor.
//
// That tensor is dense, has the compute type, and has its channels side by side.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/kernels/norm.h"
#include "cpu/tile/tile.h"

namespace tileconv::cpu {

class TileNorm {
 public:
  // Those of kernels/norm.h, for each channel of each set of positions.
  struct Coefficients {
    std::array<Address, kCoefficients> first;
    Index channels, sets, positions;  // The last are those of a set: a sample's, or all.
  };

  TileNorm(const ActivationKernels& kernels, double slope, const Coefficients& coefficients)
      : kernels_(kernels), coefficients_(coefficients), slope_(slope) {}
  virtual ~TileNorm() = default;

  // Whether the tensor's channels, whatever their groups, lie as they must.
  static bool suits(const Kernels& kernels, const TensorLayout& tensor) {
    return tensor.dtype == kernels.dtype && tensor.channels_last() &&
           (tensor.groups == 1 || (tensor.channels == 1 && tensor.group_stride == 1));
  }

  // The region lies inside the tensor, has steps of one, and has one group or one channel of each.
  // `to` is its first element's place, and `strides` those of the positions there.
  virtual void load(const View& tensor, const Region& region, Address to,
                    const Coordinates& strides, Prefetch* prefetch) const = 0;

 protected:
  // Where a patch begins.
  struct Place {
    Index in_tensor, in_tile, set, channel;
  };

  // Calls run(patch, place) for patches that cover the region. They have no tensors yet.
  template <class RunPatch>
  void for_each_patch(const TensorLayout& tensor, const Region& region,
                      const Coordinates& tile_strides, Prefetch* prefetch, RunPatch run) const {
    const auto [n, d, h, w] = region.runs;
    Coordinates outer{n.count, d.count, h.count, 1};
    if (volume(outer) == 0) return;
    Index rows = w.count;
    // Whole rows of the image, and whole images, follow each other without a gap.
    for (int a = kWidth - 1; a >= 0; --a) {
      if (outer[a] > 1 && (tensor.stride[a] != rows * tensor.stride[kWidth] ||
                           tile_strides[a] != rows * tile_strides[kWidth])) {
        break;
      }
      rows *= std::exchange(outer[a], 1);
    }
    const Range all = tensor.groups > 1 ? region.groups : region.channels;
    const Index first = dot({n.first, d.first, h.first, w.first}, tensor.stride);
    for_each_position(outer, [&](Coordinates position) {
      for (Index count = 0; position[kWidth] < rows; position[kWidth] += count) {
        const Index in_tensor = first + dot(position, tensor.stride);
        const Index number = in_tensor / coefficients_.channels;  // Of the position, in the batch.
        const Index set = number / coefficients_.positions;
        count = std::min({kMostPatchRows, rows - position[kWidth],
                          (set + 1) * coefficients_.positions - number});
        for_each_block(all, kMostPatchChannels, [&](Range channels) {
          Patch patch{
              .rows = count, .length = channels.size, .slope = slope_, .prefetch = prefetch};
          for (int i = 0; i < kCoefficients; ++i)
            patch.coefficients[i] =
                (coefficients_.first[i] + (set * coefficients_.channels + channels.begin)).data;
          run(patch,
              Place{in_tensor + channels.begin,
                    dot(position, tile_strides) + channels.begin - all.begin, set, channels.begin});
        });
      }
    });
  }

  const ActivationKernels& kernels_;
  const Coefficients coefficients_;

 private:
  const double slope_;
};

}  // namespace tileconv::cpu
