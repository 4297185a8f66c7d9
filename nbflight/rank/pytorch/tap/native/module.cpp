// The compiled tap's kernels, and the module that compiled.py loads.

#include <torch/library.h>

#include "tap.h"

namespace {

using torch::jit::Stack;

// No call has this key, so the Python tap's kernels can be registered under it.
constexpr auto PYTHON_TAP = c10::DispatchKey::TESTING_ONLY_GenericMode;

// Never destroyed, since Python has gone by then.
auto& current = *new std::shared_ptr<Tap>();
auto& libraries = *new std::vector<std::unique_ptr<torch::Library>>();

using Gil = py::gil_scoped_acquire_simple;

struct Collective : c10::OperatorKernel {
  explicit Collective(Places places) : places(places) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    {
      Gil gil;
      if (auto tap = current; tap && tap->issue(op, keys, *stack, places)) return;
    }
    op.callBoxedForDispatchKey(PYTHON_TAP, *stack);
  }

  Places places;
};

struct WaitTensor : c10::OperatorKernel {
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    Gil gil;
    auto wait = [&] {
      py::gil_scoped_release released;
      op.redispatchBoxed(keys & BELOW_TAP, stack);
    };
    auto tap = current;
    const auto& tensor = stack->back().toTensor();
    if (void* data = tap && is_plain(tensor) ? tensor.data_ptr() : nullptr; data && tap->wait_for(data, wait)) return;
    // The tensor is also the result, so a second wait is safe.
    tap && tap->python_awaits_tensors() ? op.callBoxedForDispatchKey(PYTHON_TAP, *stack) : wait();
  }
};

template <class Kernel>
void intercept(const std::string& space, const std::string& name, Kernel kernel) {
  auto key = c10::DispatchKey::BackendSelect;
  libraries.push_back(std::make_unique<torch::Library>(torch::Library::IMPL, space, key, __FILE__, __LINE__));
  libraries.back()->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(kernel)));
}

// Work.wait. Whatever is left to do is done by `in_python`, which waits again and so raises any error again.
py::object wait_for_work(py::object original, py::object in_python, py::object work, py::args rest, py::kwargs named) {
  if (auto tap = current) {
    auto* awaited = py::cast<c10d::Work*>(work);
    py::object result;
    try {
      auto wait = [&] { result = call_python(original, work.ptr()); };
      if (rest.empty() && named.empty() && tap->wait_for(awaited, wait)) return result;
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) throw;
    }
    tap->hand_over_work(awaited);
  }
  return in_python(work, *rest, **named);
}

}  // namespace

PYBIND11_MODULE(nbflight_tap, module) {
  if (!py::detail::get_type_info(typeid(c10d::Work)))
    throw py::import_error("the compiler's C++ library is not the one that torch was built with");
  py::class_<Gpu, std::shared_ptr<Gpu>>(module, "Gpu", py::module_local())
      .def(py::init<py::object, bool, py::object, Gpu::Addresses>());
  py::class_<OpenCalls>(module, "OpenCalls", py::module_local())
      .def("has_gpu_work", &OpenCalls::has_gpu_work)
      .def("complete_on", &OpenCalls::complete_on)
      .def("hand_over_before", &OpenCalls::hand_over_before);
  py::class_<Tap, std::shared_ptr<Tap>>(module, "Tap", py::module_local())
      .def(py::init<py::object>())
      .def_property_readonly("open_calls", &Tap::open_calls);
  module.def("use", [](std::shared_ptr<Tap> tap) { current = tap; });
  module.def("last_key", [] { return last_key ? last_key->bytes() : py::bytes(); });
  module.def("site", [](py::object fields, std::shared_ptr<Gpu> gpu) {
    return py::capsule(new std::shared_ptr<Site>(std::make_shared<Site>(fields, gpu)),
                       [](void* site) { delete static_cast<std::shared_ptr<Site>*>(site); });
  });
  module.def("intercept", [](const std::string& name, int count, int group, int reduce_op, int inputs, int outputs) {
    intercept("c10d", name, Collective({count, group, reduce_op, inputs, outputs}));
  });
  module.def("intercept_wait_tensor", [] { intercept("_c10d_functional", "wait_tensor", WaitTensor()); });
  module.def("remove_kernels", [] { libraries.clear(); });
  module.def("wait", wait_for_work);
}
