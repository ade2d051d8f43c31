// The base of the one-block kernels that tests define.
#pragma once

#include <vector>

#include "cuda/launch.h"
#include "runtime.h"

namespace tileconv::test {

// A kernel adds `run(arguments, block)`, which reads `in` and writes `out`.
template <class InType, class OutType, int kThreadCount, int kSharedBytes = 0>
struct SmallKernel {
  using In = InType;
  using Out = OutType;
  static constexpr int kThreads = kThreadCount;
  static constexpr int kResidentBlocks = 1;
  static constexpr int kMaxSharedBytes = kSharedBytes;

  struct Arguments {
    const In* in;
    Out* out;
  };

  template <class V>
  static TILECONV_DEVICE V* shared() {
    return reinterpret_cast<V*>(cuda::shared_memory());
  }
};

template <class Kernel>
std::vector<typename Kernel::Out> run_kernel(const std::vector<typename Kernel::In>& in,
                                             std::size_t outputs, Index blocks = 1,
                                             int schedule = 0) {
  const DeviceArray<typename Kernel::In> source(in);
  const DeviceArray<typename Kernel::Out> target{std::vector<typename Kernel::Out>(outputs)};
  on_device(architectures().front(), schedule, [&] {
    cuda::launch<Kernel>({source.data(), target.data()}, blocks, Kernel::kMaxSharedBytes, {});
  });
  return target.read();
}

}  // namespace tileconv::test
