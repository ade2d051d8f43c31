// Draws classes in given shares, and within a class repeats no item before it has given them all.
//
// Each class walks through its members in cycles, with a new permutation for each, and goes on from
// epoch to epoch. Each epoch gives each class a quota: its exact share, rounded up or down. The
// quotas are halved until a block of the epoch is small enough to list and shuffle, and the n-th
// slot of a class in that order is the n-th step of its walk. No earlier epoch or block is visited.
#pragma once

#include <span>
#include <vector>

#include "sampler/stream.h"

namespace tileconv::sampler {

class ClassStream final : public Stream {
 public:
  // `classes` holds each item's index into `shares`, and every class needs an item.
  ClassStream(std::span<const Index> classes, std::span<const double> shares, Index epoch_size,
              Interrupt& interrupt);

  std::vector<Index> classes() const;
  std::span<const double> shares() const { return shares_; }

  // The item at a step of a class's walk.
  Index member(Random walks, Index of_class, WideBits step) const;

 private:
  std::unique_ptr<Segment> prepare(Random random, Index epoch, Index position,
                                   Interrupt& interrupt) const override;
  void group_members(std::span<const Index> classes, Interrupt& interrupt);
  void place_edges(double largest_share);

  std::vector<double> shares_;
  std::vector<Index> members_;        // The items, class by class.
  std::vector<Index> member_starts_;  // One for each class, and the end.
  // Likewise, where each class's share starts in an epoch, in fixed point with 32 fractional bits.
  std::vector<WideBits> edges_;
};

}  // namespace tileconv::sampler
