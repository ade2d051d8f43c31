// What is kept for one layer whose weights and bias never change: its plans for the latest sizes,
// and its packed weights. Several threads may run it at once.
#pragma once

#include <memory>

#include "cpu/frozen/pass.h"
#include "cpu/plan/options.h"

namespace tileconv::cpu {

class FrozenLayer {
 public:
  FrozenLayer();
  ~FrozenLayer();
  FrozenLayer(const FrozenLayer&) = delete;
  FrozenLayer& operator=(const FrozenLayer&) = delete;

  // Every call must bring the same weights and bias, and the same instruction set.
  void run(const FrozenPass& pass, const Options& options, int threads);
  // Runs a depthwise layer on the result of a pointwise one without a stride, which is never
  // written. False, with nothing done, if either doesn't suit that.
  bool run_expansion(FrozenLayer& pointwise, const FrozenPass& expansion, const FrozenPass& pass,
                     const Options& options, int threads);

 private:
  class Kept;
  const std::unique_ptr<Kept> kept_;
};

// What the packed weights of all frozen layers take.
Index frozen_weight_bytes();

}  // namespace tileconv::cpu
