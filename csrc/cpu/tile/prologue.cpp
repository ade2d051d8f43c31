#include "cpu/tile/prologue.h"

namespace tileconv::cpu {

void Prologue::load(const View& x, const Region& region, Address to, const Coordinates& strides,
                    Prefetch* prefetch) const {
  for_each_patch(x, region, strides, prefetch, [&](Patch& patch, const Place& place) {
    patch.tensors[kPatchX] = {(x.data + place.in_tensor).data, x.stride[kWidth]};
    patch.tensors[kPatchResult] = {(to + place.in_tile).data, strides[kWidth]};
    kernels_.apply(patch);
  });
}

void Prologue::gate(const View& x, const Region& region, const Gradient& gradient, Index chunk,
                    Traffic traffic) {
  const Coordinates& strides = gradient.strides;
  for_each_patch(x, region, strides, traffic.prefetch, [&](Patch& patch, const Place& place) {
    patch.tensors[kPatchX] = {(x.data + place.in_tensor).data, x.stride[kWidth]};
    patch.tensors[kPatchGrad] = {(gradient.from + place.in_tile).data, strides[kWidth]};
    patch.tensors[scales_ ? kPatchXGrad : kPatchGated] = {(gradient.tensor + place.in_tensor).data,
                                                          x.stride[kWidth], traffic.streams};
    patch.sums = sums_of(place.set, chunk) + place.channel;
    patch.products = patch.sums + coefficients_.channels;
    kernels_.gate(patch);
  });
}

// Threads that share a chunk take different channels of it.
double* Prologue::sums_of(Index set, Index chunk) {
  const std::scoped_lock lock(mutex_);
  return sums_.try_emplace({set, chunk}, 2 * coefficients_.channels).first->second.data();
}

ChannelSums Prologue::sums() const {
  const Index channels = coefficients_.channels, entries = coefficients_.sets * channels;
  ChannelSums total{std::vector(entries, 0.0), std::vector(entries, 0.0)};
  for (const auto& [key, sums] : sums_) {
    const Index first = key.first * channels;
    for (Index c = 0; c < channels; ++c) total.sums[first + c] += sums[c];
    for (Index c = 0; c < channels; ++c) total.products[first + c] += sums[channels + c];
  }
  return total;
}

}  // namespace tileconv::cpu
