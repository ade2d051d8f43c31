#include "bindings/operator_chain.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

namespace tileconv {
namespace {

namespace py = pybind11;

// Just the types that the schemas of our private operators have.
c10::IValue converted(py::handle value, const c10::Argument& parameter) {
  if (value.is_none()) return {};
  const c10::Type* type = parameter.type().get();
  if (const auto* optional = type->castRaw<c10::OptionalType>())
    type = optional->getElementType().get();
  switch (type->kind()) {
    case c10::TypeKind::TensorType:
      return value.cast<at::Tensor>();
    case c10::TypeKind::StringType:
      return value.cast<std::string>();
    case c10::TypeKind::BoolType:
      return value.cast<bool>();
    case c10::TypeKind::FloatType:
      return value.cast<double>();
    case c10::TypeKind::IntType:
      return value.cast<std::int64_t>();
    default:
      return value.cast<std::vector<std::int64_t>>();
  }
}

// The slots hold the values that a call gives, and then each step's result.
class OperatorChain {
 public:
  // An operator's name, its constant arguments, and the slots of the others.
  using Call = std::tuple<std::string, py::dict, py::dict>;

  OperatorChain(std::size_t given, const std::vector<Call>& calls, std::vector<std::size_t> wanted)
      : parameters_(given), last_steps_(given + calls.size()), wanted_(std::move(wanted)) {
    for (const auto& [name, constants, slots] : calls) {
      Step step{c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "")};
      for (const c10::Argument& parameter : step.handle.schema().arguments()) {
        const char* const key = parameter.name().c_str();
        if (constants.contains(key)) {
          step.stack.push_back(converted(constants[key], parameter));
          continue;
        }
        const auto slot = slots[key].cast<std::size_t>();
        if (slot < given) parameters_[slot] = &parameter;
        last_steps_.at(slot) = slot < given ? calls.size() : steps_.size();
        step.slots.emplace_back(step.stack.size(), slot);
        step.stack.emplace_back();
      }
      steps_.push_back(std::move(step));
    }
    for (const std::size_t slot : wanted_) last_steps_.at(slot) = steps_.size();
  }

  std::vector<at::Tensor> operator()(const py::args& given) const {
    HANDLE_TH_ERRORS
    TORCH_CHECK_TYPE(given.size() == parameters_.size(), "the chain takes ", parameters_.size(),
                     " arguments, but got ", given.size());
    std::vector<c10::IValue> values, stack;
    values.reserve(last_steps_.size());
    for (std::size_t i = 0; i < given.size(); ++i)
      values.push_back(converted(given[i], *parameters_[i]));
    const py::gil_scoped_release released;
    for (std::size_t number = 0; number < steps_.size(); ++number) {
      const Step& step = steps_[number];
      stack = step.stack;
      for (const auto& [place, slot] : step.slots) stack[place] = values[slot];
      // The next result can then take its memory, which is in the cache.
      for (const auto& [place, slot] : step.slots) {
        if (last_steps_[slot] == number) values[slot] = {};
      }
      step.handle.callBoxed(stack);
      values.push_back(std::move(stack.front()));
    }
    std::vector<at::Tensor> results;
    for (const std::size_t slot : wanted_) results.push_back(values[slot].toTensor());
    return results;
    END_HANDLE_TH_ERRORS_PYBIND
  }

 private:
  struct Step {
    c10::OperatorHandle handle;
    std::vector<c10::IValue> stack;                          // With the constants.
    std::vector<std::pair<std::size_t, std::size_t>> slots;  // Each after its place in the stack.
  };

  std::vector<Step> steps_;
  std::vector<const c10::Argument*> parameters_;  // One that each given value is for.
  std::vector<std::size_t> last_steps_;           // After which each slot is emptied.
  std::vector<std::size_t> wanted_;
};

}  // namespace

void bind_operator_chain(py::module_& module) {
  py::class_<OperatorChain>(module, "OperatorChain", py::module_local())
      .def(py::init<std::size_t, const std::vector<OperatorChain::Call>&,
                    std::vector<std::size_t>>(),
           py::arg("given"), py::arg("calls"), py::arg("wanted"))
      .def("__call__", &OperatorChain::operator());
}

}  // namespace tileconv
