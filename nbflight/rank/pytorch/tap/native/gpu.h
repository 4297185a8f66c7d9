// CUDA's events on one GPU. The counterpart of Gpu in cuda/driver.py, which it leaves anything unusual to.

#pragma once

#include "python.h"

constexpr int64_t NONE = -1;

// One of Gpu's events, or None.
struct Event {
  Event() = default;
  explicit Event(py::object from) : python(std::move(from)) {
    if (!python.is_none()) raw = address<void>(GET(python, value));
  }

  py::object python = py::none();
  void* raw = nullptr;
};

class Gpu {
 public:
  // CUDA's functions, in the order of compiled._DRIVER.
  struct Driver {
    int (*record)(void* event, void* stream);
    int (*query)(void* event);
    int (*elapsed)(float* milliseconds, void* start, void* end);
    int (*is_capturing)(void* stream, int* status);
    int (*push)(void* context);
    int (*pop)(void** context);
    int (*swap_capture_mode)(int* mode);
  };
  using Addresses = std::array<intptr_t, sizeof(Driver) / sizeof(intptr_t)>;

  Gpu(py::object python, bool is_timed, py::object current_stream, const Addresses& functions)
      : driver(std::bit_cast<Driver>(functions)), python_(python), index_(GET(python, index)),
        shared_(GET(python, spare)[py::bool_(is_timed)]), current_stream_(current_stream),
        context_(address<void>(GET(GET(python, context), value))), is_timed_(is_timed) {}

  ~Gpu() {
    for (auto& event : spare_) PyList_Append(shared_.ptr(), event.python.ptr());
  }

  void* current_stream() const { return address<void>(call_python(current_stream_, index_.ptr())); }

  bool is_capturing(void* stream) const {
    int status = 0;
    if (stream) {
      py::gil_scoped_release released;
      driver.is_capturing(stream, &status);
    }
    return status;
  }

  Event spare_event() {
    if (spare_.empty())
      return Event(PyList_GET_SIZE(shared_.ptr()) ? GET(shared_, pop)() : GET(python_, new_event)(is_timed_));
    Event event = std::move(spare_.back());
    spare_.pop_back();
    return event;
  }

  void give_back(const Event& event) {
    if (event.raw) spare_.push_back(event);
  }

  Event record(void* stream) {
    Event event = spare_event();
    int error;
    {
      py::gil_scoped_release released;
      error = driver.record(event.raw, stream);
    }
    if (!error) return event;
    give_back(event);
    return Event(GET(python_, record)(intptr_t(stream), is_timed_));
  }

  // As Gpu.current, but the GIL changes hands only once. Each time can cost the program 0.1 ms.
  template <class Ask>
  void ask_without_gil(const Ask& ask) const {
    py::gil_scoped_release released;
    if (driver.push(context_)) return;
    int mode = RELAXED_CAPTURE;
    driver.swap_capture_mode(&mode);
    ask();
    driver.swap_capture_mode(&mode);
    void* popped;
    driver.pop(&popped);
  }

  // NONE unless both have fired.
  int64_t elapsed_ns(void* start, void* end) const {
    float milliseconds;
    return driver.elapsed(&milliseconds, start, end) ? NONE : std::max<int64_t>(milliseconds * 1e6, 0);
  }

  const Driver driver;

 private:
  static constexpr int RELAXED_CAPTURE = 2;

  py::object python_, index_, shared_, current_stream_;
  std::vector<Event> spare_;
  void* context_;
  bool is_timed_;
};
