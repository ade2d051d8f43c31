#include "bindings/samplers.h"

#include <pybind11/numpy.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "sampler/alias_stream.h"
#include "sampler/class_stream.h"
#include "sampler/race_stream.h"
#include "sampler/repeat_stream.h"

namespace tileconv {
namespace {

namespace py = pybind11;
using namespace py::literals;
using namespace sampler;

// Without `forcecast`, NumPy refuses a conversion that loses values.
template <typename T>
using Array = py::array_t<T, py::array::c_style>;

template <typename T>
std::span<const T> view(const Array<T>& array, const std::string& name) {
  if (array.ndim() != 1) {
    throw py::value_error(name + " must have one dimension, but has " +
                          std::to_string(array.ndim()));
  }
  if (reinterpret_cast<std::uintptr_t>(array.py::array::data()) % alignof(T) != 0) {
    throw py::value_error(name + " must be aligned in memory");
  }
  return {array.data(), static_cast<std::size_t>(array.size())};
}

// A read-only array over memory that `owner` holds.
template <typename T>
Array<T> borrow(std::span<const T> values, py::handle owner) {
  Array<T> array(std::ssize(values), values.data(), owner);
  array.attr("setflags")("write"_a = false);
  return array;
}

void raise_pending_signal() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

template <typename Kind, typename... Arguments>
std::unique_ptr<Kind> construct(Arguments... arguments) {
  const py::gil_scoped_release release;
  Interrupt interrupt(raise_pending_signal);
  return std::make_unique<Kind>(arguments..., interrupt);
}

Array<Index> draw(const Stream& stream, Bits seed, Index epoch, Index first, Index step,
                  Index count, bool endless) {
  if (count < 0 || count > kLargestEpochSize) {
    throw py::value_error("the number of indices must be from 0 to 2^53, but is " +
                          std::to_string(count));
  }
  Array<Index> items(count);
  const std::span<Index> span(items.mutable_data(), count);
  {
    const py::gil_scoped_release release;
    Interrupt interrupt(raise_pending_signal);
    stream.draw({seed, epoch, first, step, endless}, span, interrupt);
  }
  return items;
}

// Each kind has `arguments()`, from which its constructor makes the same stream again. Pickles hold
// them, and a state dict holds their hash.
py::tuple reduce(const py::object& stream) {
  return py::make_tuple(py::type::of(stream), stream.attr("arguments")());
}

}  // namespace

void bind_samplers(py::module_& module) {
  py::class_<Stream>(module, "Stream")
      .def_property_readonly("item_count", &Stream::item_count)
      .def_property_readonly("epoch_size", &Stream::epoch_size)
      .def("draw", draw, "seed"_a, "epoch"_a, "first"_a, "step"_a, "count"_a, "endless"_a)
      .def("__reduce__", reduce);

  py::class_<AliasStream, Stream>(module, "AliasStream")
      .def(py::init([](const Array<double>& weights, Index epoch_size) {
             return construct<AliasStream>(view(weights, "weights"), epoch_size);
           }),
           "weights"_a.noconvert(), "epoch_size"_a)
      .def(py::init([](const Array<Bits>& buckets, Index epoch_size) {
             return construct<AliasStream>(view(buckets, "buckets"), epoch_size);
           }),
           "buckets"_a.noconvert(), "epoch_size"_a)
      .def("arguments", [](const AliasStream& stream) {
        return py::make_tuple(borrow(stream.buckets(), py::cast(&stream)), stream.epoch_size());
      });

  py::class_<RaceStream, Stream>(module, "RaceStream")
      .def(py::init([](const Array<double>& weights, Index epoch_size) {
             return construct<RaceStream>(view(weights, "weights"), epoch_size);
           }),
           "weights"_a, "epoch_size"_a)
      .def_property_readonly("positive_count", &RaceStream::positive_count)
      .def("arguments", [](const RaceStream& stream) {
        return py::make_tuple(borrow(stream.weights(), py::cast(&stream)), stream.epoch_size());
      });

  py::class_<ClassStream, Stream>(module, "ClassStream")
      .def(py::init([](const Array<Index>& classes, const Array<double>& shares, Index epoch_size) {
             return construct<ClassStream>(view(classes, "classes"), view(shares, "shares"),
                                           epoch_size);
           }),
           "classes"_a, "shares"_a, "epoch_size"_a)
      .def("arguments", [](const ClassStream& stream) {
        return py::make_tuple(Array<Index>(stream.item_count(), stream.classes().data()),
                              borrow(stream.shares(), py::cast(&stream)), stream.epoch_size());
      });

  py::class_<RepeatStream, Stream>(module, "RepeatStream")
      .def(py::init([](const Array<double>& factors) {
             return construct<RepeatStream>(view(factors, "repeat_factors"));
           }),
           "repeat_factors"_a)
      .def("arguments", [](const RepeatStream& stream) {
        return py::make_tuple(borrow(stream.factors(), py::cast(&stream)));
      });
}

}  // namespace tileconv
