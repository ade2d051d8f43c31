// Item i appears floor(r) or ceil(r) times in an epoch of round(sum of r) positions.
//
// An epoch has a slot for each whole repeat, and one for each item that it rounds up. Systematic
// sampling over shuffled items picks those, so that their number is fixed. A keyed permutation
// shuffles the slots without listing them.
#pragma once

#include <span>
#include <vector>

#include "sampler/stream.h"

namespace tileconv::sampler {

class RepeatStream final : public Stream {
 public:
  RepeatStream(std::span<const double> factors, Interrupt& interrupt);

  std::span<const double> factors() const { return factors_; }

 private:
  struct Candidate {
    Index item;
    double chance;  // Of being rounded up.
  };

  std::unique_ptr<Segment> prepare(Random random, Index epoch, Index position,
                                   Interrupt& interrupt) const override;
  Index round_up_count() const { return epoch_size() - whole_ends_.back(); }
  double total_chance() const;
  void scale_chances(Interrupt& interrupt);

  std::vector<double> factors_;
  std::vector<Index> whole_ends_;      // Where each item's whole repeats end among the slots.
  std::vector<Candidate> candidates_;  // The items whose factor has a fractional part.
};

}  // namespace tileconv::sampler
