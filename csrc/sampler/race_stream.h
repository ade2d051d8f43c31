// Weighted draws without replacement, as a race. Each item arrives after an exponential time whose
// rate is its weight, and the order of arrival has the distribution of drawing them one by one.
#pragma once

#include <span>
#include <vector>

#include "sampler/stream.h"

namespace tileconv::sampler {

class RaceStream final : public Stream {
 public:
  RaceStream(std::span<const double> weights, Index epoch_size, Interrupt& interrupt);

  std::span<const double> weights() const { return weights_; }
  Index positive_count() const { return positive_count_; }

 private:
  std::unique_ptr<Segment> prepare(Random random, Index epoch, Index position,
                                   Interrupt& interrupt) const override;

  std::vector<double> weights_;
  Index positive_count_ = 0;
};

}  // namespace tileconv::sampler
