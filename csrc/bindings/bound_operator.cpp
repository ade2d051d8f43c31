#include "bindings/bound_operator.h"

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

class BoundOperator {
 public:
  // Each call gives the arguments that `constants` lacks, in the order of the schema.
  BoundOperator(const std::string& name, const py::dict& constants)
      : handle_(c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "")) {
    for (const c10::Argument& parameter : handle_.schema().arguments()) {
      const char* const key = parameter.name().c_str();
      if (!constants.contains(key)) open_.push_back(stack_.size());
      stack_.push_back(constants.contains(key) ? converted(constants[key], parameter)
                                               : c10::IValue());
    }
  }

  std::vector<std::string> open_names() const {
    std::vector<std::string> names;
    for (const std::size_t place : open_) names.push_back(parameter(place).name());
    return names;
  }

  at::Tensor operator()(const py::args& given) const {
    HANDLE_TH_ERRORS
    TORCH_CHECK_TYPE(given.size() == open_.size(), handle_.schema().name(), " takes ", open_.size(),
                     " more arguments, but got ", given.size());
    std::vector<c10::IValue> stack = stack_;
    for (std::size_t i = 0; i < open_.size(); ++i)
      stack[open_[i]] = converted(given[i], parameter(open_[i]));
    const py::gil_scoped_release released;
    handle_.callBoxed(stack);
    return std::move(stack.front()).toTensor();
    END_HANDLE_TH_ERRORS_PYBIND
  }

 private:
  const c10::Argument& parameter(std::size_t place) const {
    return handle_.schema().arguments()[place];
  }

  c10::OperatorHandle handle_;
  std::vector<c10::IValue> stack_;
  std::vector<std::size_t> open_;
};

}  // namespace

void bind_bound_operator(py::module_& module) {
  py::class_<BoundOperator>(module, "BoundOperator", py::module_local())
      .def(py::init<const std::string&, const py::dict&>(), py::arg("name"), py::arg("constants"))
      .def_property_readonly("open_names", &BoundOperator::open_names)
      .def("__call__", &BoundOperator::operator());
}

}  // namespace tileconv
