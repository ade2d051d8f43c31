// The operators _max_pool, _avg_pool and _adaptive_avg_pool.
//
// Our kernels take the calls that torch surely accepts. All others go to torch, for its errors.
#include "cpu/pool/pool.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/adaptive_avg_pool1d.h>
#include <ATen/ops/adaptive_avg_pool2d.h>
#include <ATen/ops/adaptive_avg_pool3d.h>
#include <ATen/ops/avg_pool1d.h>
#include <ATen/ops/avg_pool2d.h>
#include <ATen/ops/avg_pool3d.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/max_pool1d.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/max_pool3d.h>

#include <algorithm>
#include <limits>
#include <numeric>

#include "aten/fused/operation.h"
#include "aten/fused/pool_mean.h"
#include "aten/fused/tensors.h"
#include "cpu/kernels/isa.h"

namespace tileconv::aten::fused {
namespace {

using cpu::PoolKind;

struct PoolSettings {
  PoolKind kind;
  at::DimVector window;  // For an adaptive pool, the size of the output.
  at::DimVector stride, padding, dilation;
  bool ceil_mode = false, counts_padding = true;
  std::optional<Index> divisor;

  int rank() const { return static_cast<int>(window.size()); }
};

at::Tensor torch_pool(const at::Tensor& input, const PoolSettings& settings) {
  const auto& [kind, window, stride, padding, dilation, ceil_mode, counts, divisor] = settings;
  const int rank = settings.rank();
  if (kind == PoolKind::maximum) {
    constexpr std::array kPools = {at::max_pool1d, at::max_pool2d, at::max_pool3d};
    return kPools[rank - 1](input, window, stride, padding, dilation, ceil_mode);
  }
  if (kind == PoolKind::adaptive_average) {
    if (rank == 1) return at::adaptive_avg_pool1d(input, window);
    return (rank == 2 ? at::adaptive_avg_pool2d : at::adaptive_avg_pool3d)(input, window);
  }
  if (rank == 1) return at::avg_pool1d(input, window, stride, padding, ceil_mode, counts);
  return (rank == 2 ? at::avg_pool2d : at::avg_pool3d)(input, window, stride, padding, ceil_mode,
                                                       counts, divisor);
}

bool is_pool_size(Index size) { return size >= 1 && size <= cpu::kMaxPoolSize; }

std::optional<Axis> describe_axis(const PoolSettings& settings, int a, Index input) {
  if (!is_pool_size(input) || !is_pool_size(settings.window[a])) return {};
  if (settings.kind == PoolKind::adaptive_average) return Axis{input, settings.window[a]};
  for (const at::DimVector* list : {&settings.stride, &settings.padding, &settings.dilation}) {
    if (list->size() != settings.window.size()) return {};
  }
  const Index kernel = settings.window[a], stride = settings.stride[a];
  const Index pad = settings.padding[a], dilation = settings.dilation[a];
  if (!is_pool_size(stride) || !is_pool_size(dilation) || pad < 0 || pad > kernel / 2) return {};
  if (settings.kind == PoolKind::average && settings.rank() == 3 && input < kernel) return {};
  const Index room = input + 2 * pad - (kernel - 1) * dilation - 1;
  Index output = (settings.ceil_mode ? ceil_div : floor_div)(room, stride) + 1;
  if (settings.ceil_mode && (output - 1) * stride >= input + pad) --output;
  if (!is_pool_size(output)) return {};
  return Axis{input, output, kernel, stride, dilation, pad};
}

std::optional<cpu::Pool> describe_pool(const at::Tensor& input, const PoolSettings& settings) {
  const int rank = settings.rank();
  const Index leading = input.dim() - rank;
  if ((leading != 1 && leading != 2) || settings.divisor == 0) return {};
  cpu::Pool pool{.kind = settings.kind,
                 .dtype = dtype_of(input),
                 .channels_last = leading == 2 && is_channels_last(input),
                 .batch = leading == 2 ? input.size(0) : 1,
                 .channels = input.size(leading - 1),
                 .counts_padding = settings.counts_padding,
                 .divisor = settings.divisor.value_or(0)};
  Index taps = 1;
  for (int a = 0; a < rank; ++a) {
    const std::optional<Axis> axis = describe_axis(settings, a, input.size(leading + a));
    if (!axis || !is_pool_size(taps *= axis->kernel)) return {};
    pool.axes[kAxes - rank + a] = *axis;
  }
  return pool;
}

// It saves no input, and for a maximum just its taps.
class Pooling final : public Operation {
 public:
  Pooling(PoolSettings settings, const cpu::Pool& pool, c10::IntArrayRef input_sizes)
      : settings_(std::move(settings)), pool_(pool), input_sizes_(input_sizes) {}

  at::Tensor forward(const TensorList& operands, Wanted wanted, Saved& saved) override {
    const at::Tensor input = dense(operands[0], pool_.channels_last);
    at::Tensor output = empty_result(output_sizes(), input.scalar_type(), pool_.channels_last);
    saved.operands[0].reset();
    if (pool_.kind == PoolKind::maximum && wanted[0]) {
      saved.extra = empty_result(cpu::tap_bytes(pool_), at::kByte);
    }
    cpu::pool_forward(kernels_, pool_, input.const_data_ptr(), output.mutable_data_ptr(),
                      result_or_null(saved.extra), thread_count());
    return output;
  }

  TensorList backward(const at::Tensor& grad, const Saved& saved, Wanted /*all*/) const override {
    at::Tensor result = empty_result(input_sizes_, grad.scalar_type(), pool_.channels_last);
    const at::Tensor taps = dense(saved.extra);  // A hook may have packed it.
    cpu::pool_backward(kernels_, pool_, dense(grad, pool_.channels_last).const_data_ptr(),
                       data_or_null(taps), result.mutable_data_ptr(), thread_count());
    return {result};
  }

  at::Tensor replay(const Saved& saved) const override {
    const at::Tensor& input = saved.operands[0];
    if (pool_.kind != PoolKind::maximum) {
      // torch has no 3-D average of 16-bit types.
      const at::ScalarType type = input.scalar_type();
      return torch_pool(input.to(c10::promoteTypes(type, at::kFloat)), settings_).to(type);
    }
    const at::Tensor positions = empty_result(output_sizes(), at::kLong);
    cpu::locate_maxima(kernels_, pool_, dense(saved.extra).const_data_ptr(),
                       positions.mutable_data_ptr<Index>());
    const Index first = -settings_.rank();
    return at::constant_pad_nd(input.flatten(first), {0, 1},
                               -std::numeric_limits<double>::infinity())
        .gather(-1, positions.flatten(first))
        .view(positions.sizes());
  }

 private:
  at::DimVector output_sizes() const {
    at::DimVector sizes = input_sizes_;
    for (int a = 1; a <= settings_.rank(); ++a) sizes.end()[-a] = pool_.axes[kAxes - a].output;
    return sizes;
  }

  PoolSettings settings_;
  cpu::Pool pool_;
  at::DimVector input_sizes_;
  const cpu::Kernels& kernels_ = cpu::kernels_for("", pool_.dtype);
};

at::Tensor run_pool(const at::Tensor& given, const PoolSettings& settings) {
  const int rank = settings.rank();
  TORCH_CHECK_VALUE(rank >= 1 && rank <= kAxes,
                    settings.kind == PoolKind::adaptive_average ? "output_size" : "kernel",
                    " must have 1, 2 or 3 entries, but got ", c10::IntArrayRef(settings.window));
  if (!has_kernels_for(given)) return in_layout_of(given, torch_pool(given, settings));
  // On CPU, autocast has the 3-D pools run in float32.
  const bool widens = rank == 3 && at::autocast::is_autocast_enabled(at::kCPU);
  const at::Tensor input = widens ? at::autocast::cached_cast(at::kFloat, given, at::kCPU) : given;
  const std::optional<cpu::Pool> pool = describe_pool(input, settings);
  if (!pool) return in_layout_of(given, torch_pool(input, settings));
  if (settings.kind == PoolKind::adaptive_average &&
      std::ranges::count(settings.window, 1) == rank) {
    at::DimVector dims(rank);
    std::iota(dims.begin(), dims.end(), -rank);
    return fused::mean(input, dims, /*keepdim=*/true);
  }
  return in_layout_of(given,
                      run(c10::make_intrusive<Pooling>(settings, *pool, input.sizes()), {input}));
}

at::Tensor max_pool(const at::Tensor& input, c10::IntArrayRef kernel, c10::IntArrayRef stride,
                    c10::IntArrayRef padding, c10::IntArrayRef dilation, bool ceil_mode) {
  return run_pool(input, {PoolKind::maximum, at::DimVector(kernel), at::DimVector(stride),
                          at::DimVector(padding), at::DimVector(dilation), ceil_mode});
}

at::Tensor avg_pool(const at::Tensor& input, c10::IntArrayRef kernel, c10::IntArrayRef stride,
                    c10::IntArrayRef padding, bool ceil_mode, bool count_include_pad,
                    std::optional<Index> divisor_override) {
  TORCH_CHECK_VALUE(kernel.size() != 1 || !divisor_override,
                    "a 1-D pool takes no divisor_override, but got ", *divisor_override);
  return run_pool(input, {PoolKind::average, at::DimVector(kernel), at::DimVector(stride),
                          at::DimVector(padding), at::DimVector(kernel.size(), 1), ceil_mode,
                          count_include_pad, divisor_override});
}

at::Tensor adaptive_avg_pool(const at::Tensor& input, c10::IntArrayRef output_size) {
  return run_pool(input, {PoolKind::adaptive_average, at::DimVector(output_size)});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tileconv, library) {
  define(library,
         "_max_pool(Tensor input, int[] kernel, int[] stride, int[] padding, int[] dilation, "
         "bool ceil_mode) -> Tensor",
         max_pool);
  define(library,
         "_avg_pool(Tensor input, int[] kernel, int[] stride, int[] padding, bool ceil_mode, "
         "bool count_include_pad, int? divisor_override) -> Tensor",
         avg_pool);
  define(library, "_adaptive_avg_pool(Tensor input, int[] output_size) -> Tensor",
         adaptive_avg_pool);
}

}  // namespace tileconv::aten::fused
