// Under autocast, the convolution runs in the lower precision, as torch's own does.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "aten/operators.h"

namespace tileconv::aten {
namespace {

template <c10::DeviceType kDevice>
at::Tensor forward_in_low_precision(c10::DispatchKeySet /*keys*/, const at::Tensor& input,
                                    const at::Tensor& weight, const at::Tensor& bias,
                                    const Settings& settings) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  const auto cast = [](const at::Tensor& tensor) {
    return at::autocast::cached_cast(at::autocast::get_autocast_dtype(kDevice), tensor, kDevice);
  };
  return convolution(cast(input), cast(weight), cast(bias), settings);
}

template <c10::DeviceType... kDevices>
void register_autocast(torch::Library& library) {
  (library.impl("convolution",
                torch::dispatch(at::autocast::get_autocast_dispatch_key_from_device_type(kDevices),
                                TORCH_FN(forward_kernel<forward_in_low_precision<kDevices>>))),
   ...);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tileconv, library) {
  using enum c10::DeviceType;
  register_autocast<CPU, CUDA, MPS, XPU, XLA, PrivateUse1>(library);
}

}  // namespace tileconv::aten
