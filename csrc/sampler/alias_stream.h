// Independent weighted draws, by Walker's alias method.
//
// There is one bucket for each item, all equally likely. A bucket is one 64-bit word: its low bits
// name an alias, and the rest say how much of the bucket its own item keeps. A draw is one random
// number and one load, and the weights are not kept. Probabilities are resolved to about 2^-61.
#pragma once

#include <cstdlib>
#include <memory>
#include <span>

#include "sampler/stream.h"

namespace tileconv::sampler {

class AliasStream final : public Stream {
 public:
  AliasStream(std::span<const double> weights, Index epoch_size, Interrupt& interrupt);
  // Copies the buckets() of another stream.
  AliasStream(std::span<const Bits> buckets, Index epoch_size, Interrupt& interrupt);

  std::span<const Bits> buckets() const {
    return {buckets_.get(), static_cast<std::size_t>(item_count())};
  }

 private:
  struct Free {
    void operator()(Bits* memory) const { std::free(memory); }
  };

  std::unique_ptr<Segment> prepare(Random random, Index epoch, Index position,
                                   Interrupt& interrupt) const override;

  std::unique_ptr<Bits, Free> buckets_;
};

}  // namespace tileconv::sampler
