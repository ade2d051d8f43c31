// What "auto" keeps on a GPU. None has timed our kernels, so it keeps only the layers where torch
// has no more than a simple kernel, and those only on a device where ours have passed a check.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <set>

#include "aten/backend.h"

namespace tileconv::aten {

// The verdicts on the devices of one kind. Several threads may ask at once.
class GpuDefault {
 public:
  // Runs a check that waits for the device, and says so, unless a graph is being captured.
  using CheckRunner = std::function<bool(const std::function<void()>& check)>;

  // As Backend::hand_over_reason.
  std::string_view hand_over_reason(const Layer& layer, c10::Device device,
                                    const CheckRunner& run_check);

 private:
  struct Verdict {
    std::set<DType> exact;
    bool failed = false;
  };
  std::mutex mutex_;
  std::map<c10::DeviceIndex, Verdict> verdicts_;
};

}  // namespace tileconv::aten
