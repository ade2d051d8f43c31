#include "cpu/tile/density.h"

#include <cmath>
#include <numbers>

namespace tileconv::cpu {
namespace {

constexpr Index kSamples = 48, kSampleChannels = 64;

// Multiples of an irrational number spread evenly, and follow no period of the tensor.
Index spread(Index sample, double step, Index total) {
  const double multiple = (static_cast<double>(sample) + 0.5) * step;
  return static_cast<Index>((multiple - std::floor(multiple)) * static_cast<double>(total));
}

template <class T>
int density_in(const Kernels& kernels, const View& tensor, const TileNorm* norm) {
  const Index channels = std::min(tensor.channels, kSampleChannels);
  alignas(kCacheLine) T values[kSampleChannels];
  const Tile tile{{{.width = kernels.lanes}, 1, channels, {1, 1, 1, 1}, kernels.dtype},
                  {values, kernels.dtype}};
  Index nonzero = 0;
  for (Index sample = 0; sample < kSamples; ++sample) {
    Box box{.size = {1, 1, 1, 1}};
    Index position = spread(sample, std::numbers::phi, volume(tensor.size));
    for (int a = kWidth; a >= 0; --a) box.origin[a] = take_digit(position, tensor.size[a]);
    Index channel = spread(sample, std::numbers::sqrt2, tensor.groups * tensor.channels);
    const Index first = std::min(take_digit(channel, tensor.channels), tensor.channels - channels);
    const Region region = box_region({channel, 1}, {first, channels}, box);
    if (norm != nullptr) {
      norm->load(tensor, region, tile.data, tile.layout.stride, nullptr);
    } else {
      load_tile(kernels, tensor, region, tile);
    }
    nonzero += channels - std::count(values, values + channels, T{0});
  }
  const Index all = kSamples * channels;
  return static_cast<int>((nonzero * kDense + all / 2) / all);
}

}  // namespace

int density_of(const Kernels& kernels, const View& tensor, const TileNorm* norm) {
  return kernels.dtype == DType::float64 ? density_in<double>(kernels, tensor, norm)
                                         : density_in<float>(kernels, tensor, norm);
}

}  // namespace tileconv::cpu
