#include "cpu/norm/activate.h"

#include "cpu/norm/values.h"

namespace tileconv::cpu {

Activate::Activate(const ChannelShape& shape, Activation activation, const Broadcast& scale,
                   const Broadcast& shift, const Execution& execution)
    : shape_(shape),
      activation_(activation),
      scale_(scale),
      shift_(shift),
      passes_(shape, execution) {
  set(kScale, scale);
  set(kShift, shift);
}

void Activate::forward(const void* x, const void* residual, void* result) const {
  passes_.apply(activation_, {x, residual, result});
}

void Activate::backward(const void* x, const void* result, const void* grad,
                        const ActivateGradients& grads) const {
  // The kernel reads some x in any case, and this one costs no more memory traffic.
  if (x == nullptr) x = grad;
  const ChannelSums sums = passes_.gate(
      activation_, {x, nullptr, result, grad, grads.residual, grads.x}, grads.scale || grads.shift);
  write_gradients(sums, grads);
}

void Activate::write_gradients(const ChannelSums& sums, const ActivateGradients& grads) const {
  write_gradient(sums.products, scale_, grads.scale);
  write_gradient(sums.sums, shift_, grads.shift);
}

Index Activate::elements_of(const Broadcast& tensor) const {
  return (tensor.per_sample ? shape_.batch : 1) * (tensor.per_channel ? shape_.channels : 1);
}

template <class Visit>
void Activate::for_each_entry(const Broadcast& tensor, Visit visit) const {
  const Index channels = shape_.channels;
  for (Index set = 0; set < shape_.sets(); ++set) {
    const Index first = tensor.per_sample ? set * (tensor.per_channel ? channels : 1) : 0;
    for (Index c = 0; c < channels; ++c)
      visit(set * channels + c, first + (tensor.per_channel ? c : 0));
  }
}

void Activate::set(Coefficient which, const Broadcast& tensor) {
  if (!tensor.data) return;
  const std::vector<double> given = read_values(tensor.data, elements_of(tensor));
  std::vector<double> values(shape_.entries());
  for_each_entry(tensor, [&](Index entry, Index element) { values[entry] = given[element]; });
  passes_.set(which, values);
}

void Activate::write_gradient(const std::vector<double>& sums, const Broadcast& tensor,
                              Address to) const {
  if (!to) return;
  std::vector<double> totals(elements_of(tensor));
  for_each_entry(tensor, [&](Index entry, Index element) { totals[element] += sums[entry]; });
  write_values(totals, to);
}

}  // namespace tileconv::cpu
