#include "cpu/tile/epilogue.h"

#include <limits>
#include <utility>

namespace tileconv::cpu {

Epilogue::Epilogue(const Kernels& kernels, Activation activation, const void* residual)
    : kernels_(&norm_kernels_for(kernels)),
      activation_(activation),
      residual_(residual, kernels.dtype) {}

void Epilogue::apply(Address result, Index offset, Index rows, Index length, Index stride) const {
  if (empty()) return;
  // No channel has coefficients of its own, so rows without gaps may be taken as one.
  const bool joined = length == stride;
  Patch patch{.rows = joined ? 1 : rows,
              .length = joined ? rows * length : length,
              .planar = joined || length > rows,
              .slope = activation_.slope};
  patch.tensors[kPatchX] = patch.tensors[kPatchResult] = {(result + offset).data, stride};
  if (residual_) patch.tensors[kPatchResidual] = {(residual_ + offset).data, stride};
  kernels_->activations[static_cast<int>(activation_.kind)].activate(patch);
}

void Epilogue::apply(const View& result, const Region& region) const {
  Coordinates first{}, outer{}, stride{};
  for (int a = 0; a < kCoordinates; ++a) {
    const Run run = clip(region.runs[a], result.size[a]);
    first[a] = run.first;
    outer[a] = run.count;
    stride[a] = run.step * result.stride[a];
  }
  if (volume(outer) == 0) return;
  Index rows = std::exchange(outer[kWidth], 1);
  for (int a = kWidth - 1; a >= 0 && (outer[a] == 1 || stride[a] == rows * stride[kWidth]); --a) {
    rows *= std::exchange(outer[a], 1);
  }
  const Index together = region.channels.size == result.channels ? region.groups.size : 1;
  const Index origin = dot(first, result.stride) + region.channels.begin;
  for_each_block(region.groups, together, [&](Range groups) {
    for_each_position(outer, [&](const Coordinates& at) {
      apply(result.data, origin + groups.begin * result.group_stride + dot(at, stride), rows,
            groups.size * region.channels.size, stride[kWidth]);
    });
  });
}

// The result is dense here.
void Epilogue::apply(const View& result, Team team) const {
  constexpr Index kTaskElements = 8192;
  const Index elements = result.elements();
  if (empty()) return;
  for_each_task(ceil_div(elements, kTaskElements),
                team.for_bytes(elements * element_bytes(result.dtype)), [&](Index task) {
                  const Range part = block_at(task, kTaskElements, elements);
                  apply(result.data, part.begin, 1, part.size, part.size);
                });
}

std::optional<Bounds> Epilogue::bounds() const {
  if (activation_.kind == ActivationKind::relu6) return Bounds{0, 6};
  if (activation_.kind != ActivationKind::relu) return std::nullopt;
  return Bounds{0, std::numeric_limits<float>::infinity()};
}

Finish Epilogue::in_registers(const void* bias, Index offset) const {
  return {.bias = bias,
          .residual = residual_ ? (residual_ + offset).data : nullptr,
          .clamps = bounds().has_value(),
          .bounds = bounds().value_or(Bounds{})};
}

Epilogue Epilogue::remainder() const {
  Epilogue rest = *this;
  rest.residual_.data = nullptr;
  if (bounds()) rest.activation_ = {};
  return rest;
}

}  // namespace tileconv::cpu
