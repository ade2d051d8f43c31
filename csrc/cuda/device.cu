#include "cuda/convolution.h"
#include "cuda/device.h"

namespace tileconv::cuda {
namespace {

__global__ void probe() {}

}  // namespace

int current_architecture() {
  // The code's architecture counts, not the device's: sm_75 PTX has no bfloat16 mma on any GPU.
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  switch (status) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorJitCompilerNotFound:
    case cudaErrorJitCompilationDisabled:
    case cudaErrorInsufficientDriver:
      cudaGetLastError();
      return 0;
    default:
      check(status, "load the kernels");
      return attributes.ptxVersion;
  }
}

}  // namespace tileconv::cuda
