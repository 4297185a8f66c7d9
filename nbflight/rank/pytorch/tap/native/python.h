// Quick ways to read and call Python objects.

#pragma once

#include <torch/csrc/jit/python/pybind_utils.h>
// After Python's own header, which it needs.
#include <structmember.h>

namespace py = pybind11;

#define NAME(name) [] { static PyObject* text = PyUnicode_InternFromString(#name); return py::handle(text); }()
#define GET(object, name) py::getattr(object, NAME(name))

template <class T>
T* address(py::handle number) {
  return number.is_none() ? nullptr : reinterpret_cast<T*>(PyLong_AsVoidPtr(number.ptr()));
}

inline int64_t number(py::handle value) { return PyLong_AsLongLong(value.ptr()); }

inline bool is_true(py::handle value) { return PyObject_IsTrue(value.ptr()) == 1; }

// Quicker than pybind11's own call.
inline py::object call_python(py::handle function, PyObject* argument = nullptr) {
  PyObject* result = PyObject_Vectorcall(function.ptr(), &argument, argument != nullptr, nullptr);
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// An attribute that its class lists in `__slots__`. Using it needs no look-up.
class Slot {
 public:
  Slot(py::object owner, const char* name) : owner_(std::move(owner)) {
    auto member = py::getattr(py::type::handle_of(owner_), name);
    if (!Py_IS_TYPE(member.ptr(), &PyMemberDescr_Type)) throw py::type_error(std::string(name) + " is not a slot");
    auto offset = reinterpret_cast<PyMemberDescrObject*>(member.ptr())->d_member->offset;
    place_ = reinterpret_cast<PyObject**>(reinterpret_cast<char*>(owner_.ptr()) + offset);
  }

  py::handle get() const { return *place_; }
  void set(int64_t value) { Py_DECREF(std::exchange(*place_, py::int_(value).release().ptr())); }

 private:
  py::object owner_;
  PyObject** place_;
};
