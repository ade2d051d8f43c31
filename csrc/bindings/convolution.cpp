#include "bindings/convolution.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/TracerMode.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "aten/operators.h"
#include "aten/passes.h"
#include "aten/take_over.h"

namespace tileconv {
namespace {

namespace py = pybind11;
using aten::Overrides;
using aten::Settings;

// These take only what is plainly in order, and say whether it was.

bool read_plain(py::handle object, at::Tensor& tensor) {
  if (!THPVariable_CheckExact(object.ptr())) return false;  // Tensor and Parameter pass.
  tensor = THPVariable_Unpack(object.ptr());
  return !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

bool read_plain(py::handle object, c10::SymInt& number) {
  if (!PyLong_CheckExact(object.ptr())) return false;
  int overflow = 0;
  number = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  return overflow == 0;
}

bool read_plain(py::handle object, int rank, c10::SymDimVector& numbers) {
  numbers.resize(rank);
  PyObject* const raw = object.ptr();
  const bool listed = PyTuple_CheckExact(raw) || PyList_CheckExact(raw);
  if (listed && PySequence_Fast_GET_SIZE(raw) != rank) return false;
  for (int a = 0; a < rank; ++a) {
    if (!read_plain(listed ? PySequence_Fast_GET_ITEM(raw, a) : raw, numbers[a])) return false;
  }
  return true;
}

// "same" with a stride depends on the input's size, and is left to the Python code.
bool read_padding(py::handle object, const at::Tensor& weight, c10::SymIntArrayRef stride,
                  c10::SymIntArrayRef dilation, bool transposed, c10::SymDimVector& padding) {
  const int rank = static_cast<int>(stride.size());
  if (!PyUnicode_Check(object.ptr())) return read_plain(object, rank, padding);
  const auto word = object.cast<std::string_view>();
  if (transposed || (word != "same" && word != "valid")) return false;
  for (int a = 0; a < rank; ++a) {
    const Index gaps = word == "same" ? weight.size(2 + a) - 1 : 0;
    Index total = 0;
    if (__builtin_mul_overflow(gaps, dilation[a].expect_int(), &total)) return false;
    if (total != 0 && stride[a] != 1) return false;
    padding.append({total / 2, total - total / 2});
  }
  return true;
}

// Calls the operator if the arguments are ordinary and nothing in Python watches the call, and
// otherwise returns None. On a small input, torch.ops would cost as much as the convolution.
PyObject* try_convolution(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 11, "try_convolution takes the 11 arguments of convolve");
  const int rank = py::handle(arguments[0]).cast<int>();
  const bool transposed = py::handle(arguments[1]).cast<bool>();
  at::Tensor input, weight, bias;
  c10::SymDimVector stride, padding, dilation, output_padding;
  c10::SymInt groups;
  const bool plain =
      !at::impl::torch_function_mode_enabled() && !at::tracer::impl::is_dispatch_enabled() &&
      read_plain(arguments[2], input) && read_plain(arguments[3], weight) &&
      (arguments[4] == Py_None || read_plain(arguments[4], bias)) && rank > 0 &&
      weight.dim() == rank + 2 && (input.dim() == rank + 2 || input.dim() == rank + 1) &&
      read_plain(arguments[5], rank, stride) && read_plain(arguments[7], rank, dilation) &&
      read_padding(arguments[6], weight, stride, dilation, transposed, padding) &&
      read_plain(arguments[8], rank, output_padding) && read_plain(arguments[9], groups) &&
      PyUnicode_Check(arguments[10]);
  if (!plain) Py_RETURN_NONE;
  const auto algorithm = py::handle(arguments[10]).cast<std::string_view>();

  at::Tensor output;
  {
    const py::gil_scoped_release release;
    const bool batched = input.dim() == weight.dim();
    output = aten::convolution(
        batched ? input : input.unsqueeze(0), weight, bias,
        {stride, padding, dilation, transposed, output_padding, groups, algorithm});
    if (!batched) output = output.squeeze(0);
  }
  return THPVariable_Wrap(output);
  END_HANDLE_TH_ERRORS
}

Family parse_family(const std::string& text) {
  for (const Family family : kFamilies) {
    if (name(family) == text) return family;
  }
  throw py::value_error("there is no family '" + text + "'");
}

std::optional<cpu::VectorAxis> parse_vectors(const std::optional<std::string>& text) {
  if (!text) return std::nullopt;
  if (text == "channels") return cpu::VectorAxis::channels;
  if (text == "positions") return cpu::VectorAxis::positions;
  if (text == "groups") return cpu::VectorAxis::groups;
  if (text == "weights") return cpu::VectorAxis::weights;
  throw py::value_error("vectors can't run across '" + *text + "'");
}

Pass parse_pass(const std::string& text) {
  if (text == "forward") return Pass::forward;
  if (text == "input_gradient") return Pass::input_gradient;
  if (text == "weight_gradient") return Pass::weight_gradient;
  throw py::value_error("there is no pass '" + text + "'");
}

// What the dispatcher would do to a tensor on its way to a kernel.
at::Tensor materialized(const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  TORCH_CHECK(!tensor.is_meta() && !tensor.is_nested() &&
                  !tensor.key_set().has_any(c10::python_ks | c10::functorch_transforms_ks |
                                            c10::DispatchKeySet(c10::DispatchKey::Functionalize)),
              "the passes need ordinary tensors that hold their values");
  return tensor._is_zerotensor() ? tensor.clone() : tensor.resolve_conj().resolve_neg();
}

at::Tensor forward(const at::Tensor& input, const at::Tensor& weight,
                   const std::optional<at::Tensor>& bias, const Settings& settings,
                   const Overrides& overrides) {
  return aten::run_forward(materialized(input), materialized(weight),
                           materialized(bias.value_or(at::Tensor())), settings, overrides);
}

aten::Gradients backward(const at::Tensor& grad_output, const at::Tensor& input,
                         const at::Tensor& weight, const Settings& settings,
                         const Overrides& overrides, aten::GradientMask mask) {
  return aten::run_backward(materialized(grad_output), materialized(input), materialized(weight),
                            settings, mask, overrides);
}

at::Tensor input_gradient(const at::Tensor& grad_output, const at::Tensor& input,
                          const at::Tensor& weight, const Settings& settings,
                          const Overrides& overrides) {
  return backward(grad_output, input, weight, settings, overrides, {true, false, false})[0];
}

std::pair<at::Tensor, at::Tensor> weight_gradient(const at::Tensor& grad_output,
                                                  const at::Tensor& input, const at::Tensor& weight,
                                                  const Settings& settings,
                                                  const Overrides& overrides) {
  const auto grads = backward(grad_output, input, weight, settings, overrides, {false, true, true});
  return {grads[aten::kWeight], grads[aten::kBias]};
}

std::variant<Plan, std::string> plan(const std::string& pass, const at::Tensor& input,
                                     const at::Tensor& weight, const Settings& settings,
                                     const Overrides& overrides) {
  return aten::plan_pass(parse_pass(pass), input, weight, settings, overrides);
}

// Binds `run` with its three leading arguments, then the operators' own, then the overrides.
template <typename Result, typename A, typename B, typename C>
void def_pass(py::module_& module, const char* name, std::array<const char*, 3> leading,
              Result (*run)(A, B, C, const Settings&, const Overrides&), const char* doc) {
  using List = std::vector<Index>;
  using Choice = std::optional<std::string>;
  const auto function = [run](A a, B b, C c, const List& stride, const List& padding,
                              const List& dilation, bool transposed, const List& output_padding,
                              Index groups, const std::string& algorithm, const Choice& family,
                              const Choice& isa, const Choice& vectors) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto symbolic = c10::fromIntArrayRefSlow;
    return run(a, b, c,
               {symbolic(stride), symbolic(padding), symbolic(dilation), transposed,
                symbolic(output_padding), groups, algorithm},
               {family ? std::optional(parse_family(*family)) : std::nullopt, isa.value_or(""),
                parse_vectors(vectors)});
  };
  module.def(name, torch::wrap_pybind_function_no_gil(function), py::arg(leading[0]),
             py::arg(leading[1]), py::arg(leading[2]), py::arg("stride") = List{1},
             py::arg("padding") = List{0}, py::arg("dilation") = List{1},
             py::arg("transposed") = false, py::arg("output_padding") = List{0},
             py::arg("groups") = 1, py::arg("algorithm") = "auto", py::kw_only(),
             py::arg("family") = py::none(), py::arg("isa") = py::none(),
             py::arg("vectors") = py::none(), doc);
}

}  // namespace

void bind_convolution(py::module_& module) {
  py::class_<Plan>(module, "Plan", py::module_local())
      .def_property_readonly("family", [](const Plan& self) { return name(self.family); })
      .def_readonly("tiles", &Plan::tiles)
      .def_readonly("reason", &Plan::reason)
      .def_readonly("multiplications", &Plan::multiplications)
      .def_readonly("tasks", &Plan::tasks)
      .def_readonly("thread_bytes", &Plan::thread_bytes)
      .def_readonly("shared_bytes", &Plan::shared_bytes)
      .def_readonly("cost", &Plan::cost);
  py::class_<CostTerm>(module, "CostTerm", py::module_local())
      .def_readonly("work", &CostTerm::work)
      .def_readonly("rate", &CostTerm::rate)
      .def_readonly("amount", &CostTerm::amount);

  def_pass(module, "forward", {"input", "weight", "bias"}, forward, "The output.");
  def_pass(module, "input_gradient", {"grad_output", "input", "weight"}, input_gradient,
           "The gradient of the input.");
  def_pass(module, "weight_gradient", {"grad_output", "input", "weight"}, weight_gradient,
           "The gradients of the weight and the bias.");
  def_pass(module, "plan", {"pass_name", "input", "weight"}, plan,
           "The Plan of the function of that name, or a string: why torch takes over.");

  module.def("available_isas", aten::available_isas);
  module.def("default_isa", aten::default_isa);
  module.def("measure_fma_limit", torch::wrap_pybind_function_no_gil(aten::measure_fma_limit),
             py::arg("threads"));
  module.def("has_cuda_kernels", aten::has_cuda_kernels);
  module.def("take_over", aten::take_over, py::arg("algorithm"));
  module.def("set_thread_algorithm", aten::set_thread_algorithm, py::arg("algorithm"));

  static PyMethodDef shortcut[] = {
      {"try_convolution", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(try_convolution)),
       METH_FASTCALL, nullptr},
      {}};
  if (PyModule_AddFunctions(module.ptr(), shortcut) != 0) throw py::error_already_set();
}

}  // namespace tileconv
