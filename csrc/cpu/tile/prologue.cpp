#include "cpu/tile/prologue.h"

#include <utility>

namespace tileconv::cpu {
namespace {

Range channels_of(const TensorLayout& tensor, const Region& region) {
  return tensor.groups > 1 ? region.groups : region.channels;
}

Coordinates origin_of(const Region& region) {
  const auto [n, d, h, w] = region.runs;
  return {n.first, d.first, h.first, w.first};
}

}  // namespace

bool Prologue::suits(const Kernels& kernels, const TensorLayout& tensor) {
  return tensor.dtype == kernels.dtype && tensor.channels_last() &&
         (tensor.groups == 1 || (tensor.channels == 1 && tensor.group_stride == 1));
}

template <class RunPatch>
void Prologue::for_each_patch(const View& x, const Region& region, const Coordinates& other_strides,
                              Prefetch* prefetch, RunPatch run) const {
  const auto [n, d, h, w] = region.runs;
  Coordinates outer{n.count, d.count, h.count, 1};
  if (volume(outer) == 0) return;
  Index rows = w.count;
  // Whole rows of the image, and whole images, follow each other without a gap.
  for (int a = kWidth - 1; a >= 0; --a) {
    if (outer[a] > 1 && (x.stride[a] != rows * x.stride[kWidth] ||
                         other_strides[a] != rows * other_strides[kWidth])) {
      break;
    }
    rows *= std::exchange(outer[a], 1);
  }
  const Range all = channels_of(x, region);
  const Address first = x.data + dot(origin_of(region), x.stride);
  for_each_position(outer, [&](Coordinates position) {
    for_each_block({0, rows}, kMostPatchRows, [&](Range some_rows) {
      position[kWidth] = some_rows.begin;
      for_each_block(all, kMostPatchChannels, [&](Range channels) {
        Patch patch{
            .rows = some_rows.size, .length = channels.size, .slope = slope_, .prefetch = prefetch};
        patch.tensors[kPatchX] = {(first + dot(position, x.stride) + channels.begin).data,
                                  x.stride[kWidth]};
        for (std::size_t i = 0; i < coefficients_.size(); ++i) {
          patch.coefficients[i] = (coefficients_[i] + channels.begin).data;
        }
        run(patch, dot(position, other_strides), channels.begin);
      });
    });
  });
}

void Prologue::apply(const View& x, const Region& region, Address to, const Coordinates& strides,
                     Prefetch* prefetch) const {
  const Index first_channel = channels_of(x, region).begin;
  for_each_patch(x, region, strides, prefetch, [&](Patch& patch, Index offset, Index channel) {
    patch.tensors[kPatchResult] = {(to + offset + (channel - first_channel)).data, strides[kWidth]};
    kernels_.apply(patch);
  });
}

void Prologue::gate(const View& x, const View& gradient, const Region& region, Index chunk,
                    Prefetch* prefetch) {
  const Address first = gradient.data + dot(origin_of(region), gradient.stride);
  double* const sums = sums_of(chunk);
  for_each_patch(
      x, region, gradient.stride, prefetch, [&](Patch& patch, Index offset, Index channel) {
        patch.tensors[kPatchGrad] =
            patch.tensors[kPatchGated] = {(first + offset + channel).data, gradient.stride[kWidth]};
        patch.sums = sums + channel;
        patch.products = patch.sums + channels_;
        kernels_.gate(patch);
      });
}

// Threads that share a chunk take different channels of it.
double* Prologue::sums_of(Index chunk) {
  const std::scoped_lock lock(mutex_);
  return chunk_sums_.try_emplace(chunk, 2 * channels_).first->second.data();
}

std::vector<double> Prologue::sums() const {
  std::vector<double> total(2 * channels_);
  for (const auto& [chunk, sums] : chunk_sums_) {
    for (std::size_t i = 0; i < total.size(); ++i) total[i] += sums[i];
  }
  return total;
}

}  // namespace tileconv::cpu
