#include <ATen/ops/ones.h>

#include <algorithm>
#include <utility>

#include "aten/fused/norm.h"
#include "aten/fused/tensors.h"

namespace tileconv::aten::fused {

cpu::Address address_of(const at::Tensor& tensor) {
  return tensor.defined() ? cpu::Address(tensor.const_data_ptr(), dtype_of(tensor))
                          : cpu::Address();
}

bool have_suitable_types(const at::Tensor& input, at::TensorList parameters) {
  const auto all_are = [&](at::ScalarType type) {
    return std::ranges::all_of(parameters, [type](const at::Tensor& parameter) {
      return !parameter.defined() || parameter.scalar_type() == type;
    });
  };
  return all_are(input.scalar_type()) || (input.itemsize() == 2 && all_are(at::kFloat));
}

TensorList checked_links(at::TensorList input) {
  TORCH_CHECK_VALUE(!input.empty() && input.size() <= kLinks, "input must hold 1 to ", int{kLinks},
                    " tensors, but has ", input.size());
  TensorList links = input.vec();
  links.resize(kLinks);
  return links;
}

std::optional<NormCall> NormCall::plan(const at::Tensor& input, const NormParameters& parameters,
                                       const NormSettings& settings, Activation activation) {
  const bool by_group = settings.kind == NormKind::group;
  const bool measures = by_group || settings.use_input_stats;
  NormCall call;
  if (!by_group) {
    call.running_mean_ = parameters.running_mean;
    call.running_var_ = parameters.running_var;
  }
  const at::Tensor &mean = call.running_mean_, &variance = call.running_var_;
  const std::array all = {parameters.weight, parameters.bias, mean, variance};
  if (!has_kernels_for(input) || !has_kernels_for(all) || input.dim() < 2) return {};

  const Index batch = input.size(0), channels = input.size(1);
  const auto fits = [channels](const at::Tensor& parameter) {
    return !parameter.defined() || (parameter.dim() == 1 && parameter.size(0) == channels);
  };
  const auto is_buffer = [](const at::Tensor& tensor) {
    return tensor.defined() && tensor.is_contiguous() && !tensor.requires_grad();
  };
  const bool untracked = measures && !mean.defined() && !variance.defined();
  if (!std::ranges::all_of(all, fits) || !have_suitable_types(input, all) ||
      !(untracked || (is_buffer(mean) && is_buffer(variance))) ||
      (by_group && (settings.groups <= 0 || channels % settings.groups != 0)) ||
      (measures && !(settings.eps > 0))) {
    return {};
  }
  call.settings_ = settings;
  call.problem_ = {.shape = {.dtype = dtype_of(input),
                             .batch = batch,
                             .channels = channels,
                             .positions = input.numel() / (batch * channels),
                             .channels_last = is_channels_last(input),
                             .per_sample = measures && settings.kind != NormKind::batch},
                   .group_channels = by_group ? channels / settings.groups : 1,
                   .measures = measures,
                   .eps = settings.eps,
                   .activation = activation};
  return call;
}

TensorList NormCall::operands(const TensorList& links, const NormParameters& parameters) const {
  const at::Tensor& moments = links[kLinkedMoments];
  const bool suit =
      moments.defined() && settings_.kind == NormKind::batch && problem_.measures &&
      has_kernels_for(links) && moments.scalar_type() == at::kDouble && moments.is_contiguous() &&
      moments.sizes() == c10::IntArrayRef{cpu::kCoefficients, problem_.shape.channels};
  return {links[kLinkedOutput], parameters.weight, parameters.bias, suit ? moments : at::Tensor(),
          suit ? links[kLinkedAlias] : at::Tensor()};
}

void NormCall::take_statistics(const at::Tensor& x, Saved& saved) {
  const at::Tensor moments = std::exchange(saved.operands[kNormMoments], {});
  saved.operands[kNormAlias].reset();
  const at::Tensor mean = std::move(running_mean_), variance = std::move(running_var_);
  saved.extra = empty_result({2, problem_.groups()}, at::kDouble);
  auto* const statistics = saved.extra.mutable_data_ptr<double>();
  if (!problem_.measures) {
    return cpu::read_running_statistics(problem_, address_of(mean), address_of(variance),
                                        statistics);
  }
  cpu::measure_statistics(problem_, x.const_data_ptr(), statistics, {thread_count()},
                          static_cast<const double*>(data_or_null(moments)));
  if (!mean.defined()) return;
  cpu::update_running_statistics(problem_, statistics, settings_.momentum,
                                 {mean.mutable_data_ptr(), dtype_of(mean)},
                                 {variance.mutable_data_ptr(), dtype_of(variance)});
}

cpu::Norm NormCall::kernels(const Saved& saved) const {
  // A hook may have packed the statistics into another type.
  const at::Tensor statistics = dense(saved.extra.to(at::kDouble));
  return {problem_,
          statistics.const_data_ptr<double>(),
          address_of(dense(saved.operands[kNormWeight])),
          address_of(dense(saved.operands[kNormBias])),
          {thread_count()}};
}

at::Tensor NormCall::dense_like_result(const at::Tensor& tensor) const {
  return dense(tensor, problem_.shape.channels_last);
}

at::Tensor NormCall::empty_like_result(const at::Tensor& x) const {
  return empty_result(x.sizes(), x.scalar_type(), problem_.shape.channels_last);
}

cpu::NormGradients NormCall::gradients(const at::Tensor& of_x, const Saved& saved, Wanted wanted,
                                       TensorList& grads) {
  grads[defers(wanted) ? kNormAlias : kNormInput] = of_x;
  if (defers(wanted))
    grads[kNormMoments] = empty_result({cpu::kCoefficients, of_x.size(1)}, at::kDouble);
  for (const NormOperand place : {kNormWeight, kNormBias}) {
    const at::Tensor& parameter = saved.operands[place];
    if (wanted[place]) grads[place] = empty_result(parameter.sizes(), parameter.scalar_type());
  }
  return {.x = address_of(of_x).data,
          .weight = address_of(grads[kNormWeight]),
          .bias = address_of(grads[kNormBias]),
          .correction = static_cast<double*>(result_or_null(grads[kNormMoments]))};
}

// torch's kernels for channels-last lose digits where the mean is large, and its second derivatives
// refuse some mixes of types.
at::Tensor NormCall::replay_without_activation(const Saved& saved) const {
  const at::Tensor& input = saved.operands[kNormInput];
  const at::ScalarType type = at::promoteTypes(input.scalar_type(), at::kFloat);
  const auto widened = [type](const at::Tensor& tensor) {
    return tensor.defined() ? tensor.to(type) : tensor;
  };
  NormParameters parameters{widened(saved.operands[kNormWeight]),
                            widened(saved.operands[kNormBias])};
  if (!parameters.weight.defined()) parameters.weight = at::ones({input.size(1)}, type);
  if (!problem_.measures) {
    parameters.running_mean = widened(saved.extra[0]);
    parameters.running_var = widened(saved.extra[1]);
  }
  return torch_norm(widened(input).contiguous(), parameters, settings_).to(input.scalar_type());
}

}  // namespace tileconv::aten::fused
