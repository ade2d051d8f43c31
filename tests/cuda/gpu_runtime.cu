#include "cuda/convolution.h"
#include "cuda/device.h"
#include "runtime.h"

namespace tileconv::test {

std::shared_ptr<std::byte> allocate(std::size_t bytes) {
  void* data = nullptr;
  cuda::check(cudaMalloc(&data, bytes), "allocate");
  return {static_cast<std::byte*>(data), [](std::byte* memory) { cudaFree(memory); }};
}

void transfer(void* target, const void* source, std::size_t bytes) {
  if (bytes > 0) cuda::check(cudaMemcpy(target, source, bytes, cudaMemcpyDefault), "copy");
}

std::vector<int> architectures() {
  const int architecture = cuda::current_architecture();
  if (architecture == 0) throw std::runtime_error("no GPU here can run this build's kernels");
  return {architecture};
}

void on_device(int /*architecture*/, int /*schedule*/, const std::function<void()>& run) {
  run();
  cuda::check(cudaDeviceSynchronize(), "run a kernel");
}

}  // namespace tileconv::test
