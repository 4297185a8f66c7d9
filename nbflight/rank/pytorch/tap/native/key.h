// Recognises a call again by its arguments and its Python stack.

#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "python.h"

// The interpreter's own frames. The public API would make an object of each.
#define Py_BUILD_CORE
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#elif PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE

using c10::IValue;

// Where an operator has its arguments.
struct Places {
  int count, group, reduce_op, inputs, outputs;
};

inline c10::intrusive_ptr_target* capsule_of(const IValue& boxed) {
  return boxed.toObjectRef().getSlot(0).toCapsule().get();
}

inline bool is_plain(const at::Tensor& tensor) {
  return (tensor.is_cpu() || tensor.is_cuda()) && tensor.layout() == c10::kStrided && !tensor.is_nested() &&
         !tensor.key_set().has(c10::DispatchKey::Python) && tensor.has_storage();
}

// Gives `visit` each frame's code and its place in that, from the inside out, while it returns true.
template <class Visit>
void each_frame(PyThreadState* thread, const Visit& visit) {
#if PY_MINOR_VERSION >= 14  // The low bits of a reference are tags.
  for (auto* it = thread->current_frame; it && visit(it->f_executable.bits & ~3, it->instr_ptr);) it = it->previous;
#elif PY_MINOR_VERSION == 13
  for (auto* it = thread->current_frame; it && visit(it->f_executable, it->instr_ptr);) it = it->previous;
#elif PY_MINOR_VERSION >= 11
  for (auto* it = thread->cframe->current_frame; it && visit(it->f_code, it->prev_instr);) it = it->previous;
#else
  for (auto* it = thread->frame; it && visit(it->f_code, it->f_lasti);) it = it->f_back;
#endif
}

// A digest of all that a call's record depends on. Two calls share one by chance too seldom to matter.
class Key {
 public:
  void add(uint64_t word) {
    auto product = __uint128_t(halves_[0] ^ word) * 0x9E3779B97F4A7C15;
    halves_[0] = uint64_t(product) ^ uint64_t(product >> 64) ^ halves_[1];
    halves_[1] = (halves_[1] + word) * 0xD6E8FEB86659FD93 + 1;
  }

  // Returns false for what only the Python tap can read.
  bool add_arguments(const IValue* arguments, const Places& places) {
    add(intptr_t(&places));
    for (int at = 0; at < places.count; ++at) {
      if (at == places.group) add(intptr_t(capsule_of(arguments[at])));
      else if (at == places.reduce_op) add(static_cast<c10d::ReduceOp*>(capsule_of(arguments[at]))->op_);
      else if (!add_value(arguments[at])) return false;
    }
    return true;
  }

  // Up to the frame that runs `stop_at`. Returns whether one of them runs `sought`.
  bool add_frames(PyThreadState* thread, py::handle stop_at, py::handle sought) {
    bool is_found = false;
    each_frame(thread, [&](auto code, auto place) {
      add(intptr_t(code));
      add(intptr_t(place));
      is_found |= intptr_t(code) == intptr_t(sought.ptr());
      // The interpreter's own entry frames have None for their code.
      return intptr_t(code) != intptr_t(stop_at.ptr()) || stop_at.is_none();
    });
    return is_found;
  }

  py::bytes bytes() const { return {reinterpret_cast<const char*>(halves_), sizeof(halves_)}; }

 private:
  bool add_value(const IValue& value) {
    if (value.isTensor()) {
      const auto& tensor = value.toTensor();
      if (!tensor.defined()) return true;
      if (!is_plain(tensor)) return false;
      add(int64_t(tensor.scalar_type()) << 32 | (tensor.get_device() + 1) << 16 | tensor.dim());
      for (auto size : tensor.sizes()) add(size);
    } else if (value.isList()) {
      add(value.toListRef().size());
      for (const auto& item : value.toListRef())
        if (!add_value(item)) return false;
    } else if (value.isInt() || value.isBool()) {
      add(value.isInt() ? value.toInt() : value.toBool());
    } else {
      return value.isNone();
    }
    return true;
  }

  uint64_t halves_[2] = {1, 1};
};
