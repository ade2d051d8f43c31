#include "bindings/observation.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "aten/hand_over.h"
#include "aten/observation.h"
#include "aten/rehearsal.h"

namespace tileconv {

void bind_observation(pybind11::module_& module) {
  namespace py = pybind11;
  using cpu::Observation;
  py::class_<Observation>(module, "Observation", py::module_local())
      .def_readonly("notes", &Observation::notes)
      .def_readonly("task_seconds", &Observation::task_seconds)
      .def_readonly("schedule_seconds", &Observation::schedule_seconds)
      .def_readonly("serial_seconds", &Observation::serial_seconds);
  module.def("observe", aten::observe, py::arg("call"), py::arg("simulates") = false,
             "What the CPU passes did during call().");
  module.def("held_scratch_bytes", aten::held_scratch_bytes);
  module.def("count_hand_overs", aten::count_hand_overs);
  module.def("rehearse", aten::rehearse, py::arg("role"));
}

}  // namespace tileconv
