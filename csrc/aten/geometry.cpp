#include "aten/geometry.h"

#include "aten/formats.h"

namespace tileconv::aten {
namespace {

using c10::SymInt;

// Whether count * step is too long for an axis. Symbolic sizes pass: comparing them would narrow
// the shapes that a compiled graph accepts, and the real call checks again.
bool too_long(const SymInt& count, const SymInt& step = 1) {
  if (count.is_heap_allocated() || step.is_heap_allocated()) return false;
  Index length = 0;
  return __builtin_mul_overflow(count.as_int_unchecked(), step.as_int_unchecked(), &length) ||
         length > kMaxAxisLength;
}

void check_list(const char* name, c10::SymIntArrayRef values, int rank, Index least,
                bool pairs_allowed = false) {
  const auto count = static_cast<int>(values.size());
  TORCH_CHECK(count == 1 || count == rank || (pairs_allowed && count == 2 * rank), name,
              " must have one entry, or one for each of the ", rank, " spatial axes, but got ",
              name, "=", values);
  for (const SymInt& value : values) {
    TORCH_SYM_CHECK(value.sym_ge(least), name, " must be at least ", least, ", but got ", name, "=",
                    values);
  }
}

const SymInt& entry(c10::SymIntArrayRef values, int axis) {
  return values[values.size() == 1 ? 0 : axis];
}

void check_alike(const char* name, const at::Tensor& tensor, const at::Tensor& input) {
  TORCH_CHECK(tensor.dtype() == input.dtype(), name, " must have the input's dtype, ",
              input.scalar_type(), ", but got ", tensor.scalar_type());
  TORCH_CHECK(tensor.device() == input.device(), name, " must be on the input's device, ",
              input.device(), ", but is on ", tensor.device());
}

// Returns the number of output channels.
SymInt check_channels(const at::Tensor& input, const at::Tensor& weight, const Settings& settings) {
  const SymInt& groups = settings.groups;
  const c10::SymIntArrayRef shape = weight.sym_sizes();
  TORCH_SYM_CHECK(groups.sym_gt(0), "groups must be positive, but got groups=", groups);
  TORCH_SYM_CHECK(shape[0].sym_ge(groups).sym_and((shape[0] % groups).sym_eq(0)),
                  "the first size of weight must be a positive multiple of groups=", groups,
                  ", but got weight of size ", shape);
  TORCH_CHECK(!too_long(shape[1], groups), "weight of size ", shape, " with groups=", groups,
              " has too many channels");
  const SymInt grouped = shape[1] * groups;
  const SymInt& expected = settings.transposed ? shape[0] : grouped;
  TORCH_SYM_CHECK(input.sym_size(1).sym_eq(expected), "with groups=", groups,
                  " and weight of size ", shape, ", input must have ", expected,
                  " channels, but got input of size ", input.sym_sizes());
  return settings.transposed ? grouped : shape[0];
}

AxisSettings axis_settings(const Settings& settings, int rank, int axis) {
  const bool pairs = static_cast<int>(settings.padding.size()) == 2 * rank;
  return {.stride = entry(settings.stride, axis),
          .dilation = entry(settings.dilation, axis),
          .pad_before = entry(settings.padding, pairs ? 2 * axis : axis),
          .pad_after = entry(settings.padding, pairs ? 2 * axis + 1 : axis),
          .output_padding = settings.transposed ? entry(settings.output_padding, axis) : 0};
}

// Each term is bounded before it is used, so that no sum or product here overflows.
SymInt output_length(const at::Tensor& input, const at::Tensor& weight, const Settings& settings,
                     const AxisSettings& axis, int dim) {
  const SymInt& length = input.sym_sizes()[dim];
  const SymInt& kernel = weight.sym_sizes()[dim];
  TORCH_SYM_CHECK(kernel.sym_gt(0), "the kernel must not be empty, but got weight of size ",
                  weight.sym_sizes());
  TORCH_SYM_CHECK(
      length.sym_gt(0).sym_or(input.sym_size(0).sym_eq(0)).sym_or(input.sym_size(1).sym_eq(0)),
      "only the batch or the channels may be empty, but got input of size ", input.sym_sizes());
  TORCH_CHECK(!too_long(length), "input of size ", input.sym_sizes(), " is too large");
  TORCH_CHECK(!too_long(kernel - 1, axis.dilation), "dilation=", settings.dilation,
              " is too large for weight of size ", weight.sym_sizes());
  TORCH_CHECK(!too_long(axis.pad_before) && !too_long(axis.pad_after) &&
                  !too_long(length + axis.pad_before + axis.pad_after),
              "padding=", settings.padding, " is too large");
  const SymInt span = (kernel - 1) * axis.dilation + 1;
  const SymInt padding = axis.pad_before + axis.pad_after;

  if (!settings.transposed) {
    TORCH_SYM_CHECK((length + padding).sym_ge(span), "the kernel of weight of size ",
                    weight.sym_sizes(), " with dilation=", settings.dilation,
                    " is larger than input of size ", input.sym_sizes(),
                    " with padding=", settings.padding);
    return (length + padding - span) / axis.stride + 1;
  }

  TORCH_SYM_CHECK(
      axis.output_padding.sym_lt(axis.stride).sym_or(axis.output_padding.sym_lt(axis.dilation)),
      "output_padding must be smaller than either stride=", settings.stride,
      " or dilation=", settings.dilation, ", but got output_padding=", settings.output_padding);
  TORCH_CHECK(!too_long(axis.output_padding), "output_padding=", settings.output_padding,
              " is too large");
  TORCH_CHECK(
      !too_long(length - 1, axis.stride) && (length.maybe_as_int() != 0 || !too_long(axis.stride)),
      "stride=", settings.stride, " is too large for input of size ", input.sym_sizes());
  const SymInt unpadded = (length - 1) * axis.stride + span + axis.output_padding;
  TORCH_CHECK(!too_long(unpadded), "stride=", settings.stride, " and dilation=", settings.dilation,
              " are too large for input of size ", input.sym_sizes());
  TORCH_SYM_CHECK(unpadded.sym_gt(padding), "padding=", settings.padding,
                  " leaves no output for input of size ", input.sym_sizes(), " and weight of size ",
                  weight.sym_sizes());
  return unpadded - padding;
}

}  // namespace

Algorithm parse_algorithm(std::string_view text) {
  if (text == "auto") return Algorithm::automatic;
  if (text == "tiled") return Algorithm::tiled;
  TORCH_CHECK_VALUE(text == "direct", "algorithm must be 'auto', 'tiled' or 'direct', but got '",
                    text, "'");
  return Algorithm::direct;
}

Geometry check_arguments(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                         const Settings& settings) {
  TORCH_CHECK(weight.dim() >= 3 && weight.dim() <= 2 + kAxes,
              "weight must have 3, 4 or 5 dimensions, but got weight of size ", weight.sym_sizes());
  TORCH_CHECK(input.dim() == weight.dim(), "input must have ", weight.dim(),
              " dimensions, like weight of size ", weight.sym_sizes(), ", but got input of size ",
              input.sym_sizes());
  check_alike("weight", weight, input);
  const int rank = static_cast<int>(weight.dim()) - 2;
  check_list("stride", settings.stride, rank, 1);
  check_list("dilation", settings.dilation, rank, 1);  // First, since "same" padding follows it.
  check_list("padding", settings.padding, rank, 0, /*pairs_allowed=*/true);
  if (settings.transposed) check_list("output_padding", settings.output_padding, rank, 0);

  const SymInt out_channels = check_channels(input, weight, settings);
  if (bias.defined()) {
    check_alike("bias", bias, input);
    TORCH_CHECK(bias.dim() == 1, "bias must have one dimension, but got size ", bias.sym_sizes());
    TORCH_SYM_CHECK(bias.sym_size(0).sym_eq(out_channels), "bias must have one entry for each of ",
                    out_channels, " output channels, but got size ", bias.sym_sizes());
  }

  Geometry geometry{.rank = rank,
                    .transposed = settings.transposed,
                    .groups = settings.groups,
                    .algorithm = parse_algorithm(settings.algorithm),
                    .output_sizes = {input.sym_size(0), out_channels},
                    .output_format = our_format(input, weight)};
  for (int a = 0; a < rank; ++a) {
    geometry.axes[a] = axis_settings(settings, rank, a);
    geometry.output_sizes.push_back(
        output_length(input, weight, settings, geometry.axes[a], 2 + a));
  }
  return geometry;
}

Geometry check_backward_arguments(const at::Tensor& grad_output, const at::Tensor& input,
                                  const at::Tensor& weight, const Settings& settings) {
  Geometry geometry = check_arguments(input, weight, {}, settings);
  check_alike("grad_output", grad_output, input);
  const c10::SymIntArrayRef expected = geometry.output_sizes;
  TORCH_SYM_CHECK(c10::sym_equals(grad_output.sym_sizes(), expected),
                  "grad_output must have the output's size, ", expected, ", but got size ",
                  grad_output.sym_sizes());
  return geometry;
}

}  // namespace tileconv::aten
