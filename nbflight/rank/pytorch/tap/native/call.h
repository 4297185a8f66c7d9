// What is known of a call before it is made, and while it is open.

#pragma once

#include <thread>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "gpu.h"

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Queue = std::pair<std::thread::id, void*>;  // A thread and a stream.

// As in protocol/states.py.
enum State { SCHEDULED, STARTED, COMPLETED };
enum Flag { TIMED = 1, DETACHED = 2, END_IS_BOUND = 4 };

// The fields of compiled.Site.
struct Site {
  Site(py::object from, std::shared_ptr<Gpu> gpu)
      : python(from), counted(GET(from, counted)), seqs(counted, "seqs"), ended_ns(counted, "ended_ns"),
        is_broken(GET(from, group), "broken"), target(GET(from, group), "target"),
        boxed_target(GET(from, group), "boxed_target"), now_counted(GET(from, backend), "counted"),
        gpu(std::move(gpu)), positions(py::cast<decltype(positions)>(GET(from, positions))),
        size_codes(py::cast<decltype(size_codes)>(GET(from, size_codes))), size(number(GET(from, size))),
        size_table(address<int64_t>(GET(from, size_table))), flags(number(GET(from, flags))),
        is_async(is_true(GET(from, is_async))), is_detached(is_true(GET(from, is_detached))) {}

  // False once its group is broken, aborted or destroyed.
  bool is_usable() const {
    return !is_true(is_broken.get()) && now_counted.get().is(counted) && !target.get().is_none();
  }

  py::object python, counted;
  Slot seqs, ended_ns, is_broken, target, boxed_target, now_counted;
  std::shared_ptr<Gpu> gpu;  // Null if it runs on the host.
  std::array<int64_t, 3> positions;
  std::vector<int64_t> size_codes;
  int64_t size, *size_table, flags;
  bool is_async, is_detached;
};

struct Call {
  std::shared_ptr<Site> site;
  int64_t id = 0, seq = 0, issued_ns = 0, flags = 0, gpu_ns = NONE;
  c10::SmallVector<void*, 2> written;
  void* stream = nullptr;
  Event start, end;
  std::optional<Queue> end_queue;  // Of a synchronous call, whose end event follows it at once.
  c10::IValue boxed_work;
  WorkPtr work;
  bool is_accepted = false, is_held = true;
  py::object operation;  // Set once it has been handed over.
};
using CallPtr = std::shared_ptr<Call>;
