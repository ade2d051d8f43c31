// What the fused operators share: their registration, and their place in autograd.
//
// The first result of each equals an expression of torch's operators. Its kernel sits above
// autograd and sees the autocast state. It asks has_kernels_for() of its tensors, and then either
// computes that expression or runs an Operation.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <torch/library.h>

#include <bitset>
#include <vector>

namespace tileconv::aten::fused {

using TensorList = std::vector<at::Tensor>;  // An absent operand is undefined.
using Wanted = std::bitset<8>;               // For each operand: whether it needs a gradient.

// What lasts from a forward pass to its backward pass.
struct Saved {
  TensorList operands;  // All of them, until `forward` resets those whose values it won't need.
  at::Tensor result;    // If `forward` sets it, nobody may change the result in place.
  at::Tensor extra;     // Statistics or indices.
  // In a backward pass: the gradient of what was passed on, unless the operation has taken it.
  mutable at::Tensor passed;
};

// One call on our kernels. It holds the arguments other than tensors, so that it can outlive them.
class Operation : public torch::CustomClassHolder {
 public:
  // These two run below autograd and without autocast. `wanted` is empty if no backward pass can
  // follow. `grad` passes has_kernels_for(), and may have any strides.
  virtual at::Tensor forward(const TensorList& operands, Wanted wanted, Saved& saved) = 0;
  virtual TensorList backward(const at::Tensor& grad, const Saved& saved, Wanted wanted) const = 0;

  // The torch expression once more, moving no buffer. Autograd differentiates it in place of
  // `backward` under create_graph, and for a gradient that our kernels can't read. Zeros stand in
  // for the operands that were not saved.
  virtual at::Tensor replay(const Saved& saved) const = 0;

  // An operation may have further results, which are asked for right after `forward`. If any of
  // them gets a gradient, `backward_of_all` is given those of all results, defined or not.
  virtual TensorList further_results(const at::Tensor& /*result*/) { return {}; }
  virtual TensorList backward_of_all(const TensorList& grads, const Saved& saved,
                                     Wanted wanted) const {
    return backward(joined(grads, saved), saved, wanted);
  }
  // What those come to, as a gradient of the first result alone.
  virtual at::Tensor joined(const TensorList& grads, const Saved& /*saved*/) const {
    return grads[0];
  }

  // It may give its first operand as one more result, after all others, for another user of that
  // operand. It may then add that user's gradient to its own on the way, which spares a pass.
  virtual bool passes_on() const { return false; }
};

TensorList run_for_all(c10::intrusive_ptr<Operation> operation, const TensorList& operands);
inline at::Tensor run(c10::intrusive_ptr<Operation> operation, const TensorList& operands) {
  return std::move(run_for_all(std::move(operation), operands)[0]);
}

// Whether each defined tensor is a strided CPU tensor of a float type that has elements and memory,
// and no subclass, dispatch mode, torch.func transform or forward-mode AD has to see the call.
bool has_kernels_for(at::TensorList tensors);

// As autocast casts the arguments of a convolution or a product, if it is on for their device.
at::Tensor autocast_to_lower_precision(const at::Tensor& tensor);

// The second key comes before all of torch.func's, which then see the torch expression alone.
template <class Kernel>
void define(torch::Library& library, const std::string& schema, Kernel* kernel) {
  library.def(schema.c_str());
  const std::string name = schema.substr(0, schema.find('('));
  for (const c10::DispatchKey key : {c10::DispatchKey::CompositeImplicitAutograd,
                                     c10::DispatchKey::FuncTorchDynamicLayerFrontMode}) {
    library.impl(name.c_str(), torch::dispatch(key, kernel));
  }
}

}  // namespace tileconv::aten::fused
