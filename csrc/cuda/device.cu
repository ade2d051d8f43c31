#include "cuda/convolution.h"
#include "cuda/device.h"

namespace tileconv::cuda {
namespace {

__global__ void probe() {}

// By default, a capture on any thread forbids all others to wait or to allocate.
class RelaxedCapture {
 public:
  RelaxedCapture() {
    check(cudaThreadExchangeStreamCaptureMode(&other_), "relax the capture mode");
  }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&other_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode other_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace

bool run_outside_capture(void* stream, const std::function<void()>& work) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "query the stream");
  if (status != cudaStreamCaptureStatusNone) return false;
  const RelaxedCapture relaxed;
  work();
  return true;
}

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
