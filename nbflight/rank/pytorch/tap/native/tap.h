// The tap's hot path. It records a call that repeats one which the Python tap has already recorded, with the
// same arguments and stack, and gives every other call to the Python tap.
//
// The GIL guards all state in this folder, and is released around every call that can block.

#pragma once

#include "key.h"
#include "open_calls.h"

constexpr c10::DispatchKeySet BELOW_TAP(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);

inline thread_local std::optional<Key> last_key;  // Of this thread's latest call, if it can have one.

template <class Visit>
void each_tensor(const IValue& value, const Visit& visit) {
  if (value.isTensor()) return visit(value.toTensor());
  for (const auto& item : value.toListRef()) each_tensor(item, visit);
}

class Tap {
 public:
  // `python` is a compiled.CompiledTap.
  explicit Tap(py::object python)
      : python_(python), recorder_(GET(python, recorder)), sites_(GET(GET(recorder_, ring), defined)),
        by_address_(GET(GET(GET(python, world), works), by_address)), kernel_code_(GET(python, kernel_code)),
        thread_entry_(GET(python, thread_entry)), is_on_(recorder_, "on"), refusing_(GET(python, aborter), "refusing"),
        batching_(GET(python, world), "batching"), checks_(GET(python, world), "checks"),
        raw_calls_(address<int64_t>(GET(python, raw_calls))), claim_(address<void(void*, int)>(GET(python, claim))),
        ring_(python, GET(recorder_, ring)), open_(python, ring_) {
    auto main = PyLong_AsUnsignedLong(GET(python, main_thread).ptr());
    for (auto* it = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); it; it = PyThreadState_Next(it))
      if (it->thread_id == main) main_thread_ = it;
  }

  OpenCalls& open_calls() { return open_; }

  // Returns false, with nothing issued, if the call is for the Python tap.
  bool issue(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack, const Places& places) {
    CallPtr call;
    Event end;
    guarded([&] {
      call = begin(&stack[stack.size() - places.count], places);
      if (call && call->site->gpu && !call->site->is_async) end = call->site->gpu->spare_event();
    });
    if (!call) return false;
    Gpu* gpu = call->site->gpu.get();
    bool has_end = false;
    try {
      py::gil_scoped_release released;
      Claim claim(claim_);
      op.redispatchBoxed(keys & BELOW_TAP, &stack);
      has_end = end.raw && !gpu->driver.record(end.raw, call->stream);
    } catch (const std::exception& error) {
      if (gpu) gpu->give_back(end);
      auto* of_torch = dynamic_cast<const c10::Error*>(&error);
      auto* message = of_torch ? of_torch->what_without_backtrace() : error.what();
      guarded([&] { GET(python_, note_raised)(call->site->python, open_.hand_over(call), message); });
      throw;
    }
    if (has_end && call->is_held) {
      call->end = std::move(end);
      call->end_queue = Queue{std::this_thread::get_id(), call->stream};
      call->is_accepted = true;
    } else {
      if (gpu) gpu->give_back(end);
      guarded([&] { accept(call, op.schema().returns().empty() ? IValue() : stack.back()); });
    }
    return true;
  }

  // Calls `wait` if the operation of this Work or tensor is held here. Returns whether that was all to do.
  template <class Wait>
  bool wait_for(void* awaited, const Wait& wait) {
    CallPtr call = open_.find(awaited);
    if (!call) return false;
    if (!call->is_held) return open_.hand_over(call), false;  // Another thread is handing it over: wait for that.
    bool on_gpu = bool(call->site->gpu);
    call->flags = (call->flags & ~DETACHED) | (on_gpu && !ring_.is_latest(*call) ? END_IS_BOUND : 0);
    ring_.update_open(*call);
    try {
      wait();
    } catch (const std::exception&) {
      guarded([&] { open_.hand_over(call); });
      throw;
    }
    guarded([&] {
      if (call->is_held) on_gpu ? open_.end_wait_on_gpu(call) : open_.end_wait_on_host(*call);
      if (!call->operation) return;
      auto operation = open_.hand_over(call);
      // A second wait only queues on a GPU. On Gloo it may copy the result again, so Python must not make one.
      if (!on_gpu) GET(recorder_, finish)(operation);
    });
    return !call->operation || !on_gpu;
  }

  bool python_awaits_tensors() const { return PyDict_Size(by_address_.ptr()) > 0; }

  void hand_over_work(c10d::Work* work) {
    if (CallPtr call = open_.find(work)) guarded([&] { open_.hand_over(call); });
  }

 private:
  // Tells NCCL's plugin that this thread's calls are recorded here.
  struct Claim {
    explicit Claim(void (*claim)(void*, int)) : claim(claim) {
      if (claim) claim(this, true);
    }
    ~Claim() {
      if (claim) claim(this, false);
    }
    void (*claim)(void*, int);
  };

  // An error of the recorder's own must not reach the job. Aborted and KeyboardInterrupt must.
  template <class Step>
  void guarded(const Step& step) {
    try {
      step();
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) throw;
      GET(recorder_, switch_off)(error.value());
    } catch (const std::exception& error) {
      GET(recorder_, switch_off)(py::handle(PyExc_RuntimeError)(error.what()));
    }
  }

  std::shared_ptr<Site> find_site(const IValue* arguments, const Places& places) {
    last_key.reset();
    Key key;
    if (!key.add_arguments(arguments, places)) return nullptr;
    auto* thread = PyThreadState_Get();
    bool is_pythons = key.add_frames(thread, kernel_code_, thread_entry_);
    if (thread != main_thread_) {  // As in stacks.continuation.
      bool is_autograd = !is_pythons && main_thread_;
      key.add(is_autograd ? NONE : PyThreadState_GetID(thread));
      if (is_autograd) key.add_frames(main_thread_, kernel_code_, thread_entry_);
    }
    PyObject* site = PyDict_GetItem(sites_.ptr(), key.bytes().ptr());
    last_key = key;
    return site ? *static_cast<std::shared_ptr<Site>*>(PyCapsule_GetPointer(site, nullptr)) : nullptr;
  }

  bool admits(const Site& site) const {
    return is_true(is_on_.get()) && refusing_.get().is_none() && !is_true(batching_.get()) && site.is_usable();
  }

  CallPtr begin(IValue* arguments, const Places& places) {
    auto site = find_site(arguments, places);
    if (!site || !admits(*site)) return nullptr;
    auto call = std::make_shared<Call>();
    call->site = site;
    call->flags = site->flags;
    if (site->gpu) {
      call->stream = site->gpu->current_stream();
      if (site->gpu->is_capturing(call->stream)) return nullptr;
    }
    if (raw_calls_ && raw_calls_[0] != raw_calls_[1]) GET(python_, record_raw_calls)();
    if (!checks_.get().is_none()) {
      IValue first;
      if (places.inputs != NONE)
        each_tensor(arguments[places.inputs], [&](const at::Tensor& it) { first = first.isNone() ? it : first; });
      GET(python_, note_collective)(site->python, torch::jit::toPyObject(first));
    }
    if (places.outputs != NONE)
      each_tensor(arguments[places.outputs], [&](const at::Tensor& it) { call->written.push_back(it.data_ptr()); });
    call->issued_ns = now_ns();
    if (call->flags & TIMED) call->start = site->gpu->record(call->stream);
    if (!append(call)) {
      if (site->gpu) site->gpu->give_back(call->start);
      return nullptr;
    }
    if (auto target = site->boxed_target.get(); !target.is_none())
      arguments[places.group] = py::cast<torch::jit::Object&>(target)._ivalue();
    return call;
  }

  bool append(const CallPtr& call) {
    Ring::Lock lock(ring_);
    // Again, because recording an event waits while the launch queue is full, and an abort may have come.
    if (!admits(*call->site) || !ring_.append(*call)) return false;
    open_.hold(call);
    return true;
  }

  void accept(const CallPtr& call, const IValue& result) {
    const Site& site = *call->site;
    auto* work = result.isObject() ? static_cast<c10d::Work*>(capsule_of(result)) : nullptr;
    // Python records a synchronous end event that has failed here, and has Gloo's callback for an asynchronous end.
    if (!call->is_held || !work || bool(site.gpu) != site.is_async) {
      auto operation = open_.hand_over(call);
      GET(python_, note_accepted)(site.python, operation, torch::jit::toPyObject(work ? result : IValue()));
      return;
    }
    open_.follow_work(call, result, work);
    call->is_accepted = true;
    if (site.is_detached) {
      call->flags |= DETACHED;
      ring_.update_open(*call);
    }
  }

  py::object python_, recorder_, sites_, by_address_, kernel_code_, thread_entry_;
  Slot is_on_, refusing_, batching_, checks_;
  volatile int64_t* raw_calls_;  // How many NCCL's plugin has seen, and how many of them are recorded.
  void (*claim_)(void*, int);
  PyThreadState* main_thread_ = nullptr;
  Ring ring_;
  OpenCalls open_;
};
