#include "cpu/tile/moments.h"

#include <algorithm>
#include <memory>

namespace tileconv::cpu {

void Moments::begin(const Kernels& kernels, Index boxes, Index channels) {
  lanes_ = kernels.lanes;
  boxes_ = boxes;
  channels_ = channels;
  box_stride_ = 2 * round_up(channels, lanes_);
  const std::size_t bytes = boxes * box_stride_ * element_bytes(kernels.dtype);
  std::size_t space = bytes + kCacheLine;
  memory_.assign(space, {});
  void* first = memory_.data();
  first_ = {std::align(kCacheLine, bytes, first, space), kernels.dtype};
}

template <class T>
void Moments::add_up(const T* first, double* totals) const {
  std::vector<double> vectors(box_stride_);
  for (const T* box = first; box != first + boxes_ * box_stride_; box += box_stride_) {
    for (Index i = 0; i < box_stride_; ++i) vectors[i] += box[i];
  }
  for (Index channel = 0; channel < channels_; channel += lanes_) {
    const Index count = std::min(lanes_, channels_ - channel);
    std::copy_n(&vectors[2 * channel], count, totals + channel);
    std::copy_n(&vectors[2 * channel + lanes_], count, totals + channels_ + channel);
  }
}

void Moments::add_up(double* totals) const {
  if (first_.dtype == DType::float64) return add_up(reinterpret_cast<double*>(first_.data), totals);
  add_up(reinterpret_cast<float*>(first_.data), totals);
}

}  // namespace tileconv::cpu
