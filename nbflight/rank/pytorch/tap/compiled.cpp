// The tap's hot path. It records a call that repeats one which the Python tap has already recorded, with the
// same arguments and stack, and gives every other call to the Python tap. It keeps an operation only while
// all goes well, and for a round or two of the watchdog. Then it hands it over: see compiled.py.
//
// The GIL guards all state here, and is released around every call that can block.

#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/library.h>

#include <chrono>
#include <cstring>
#include <map>
#include <ranges>
#include <thread>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace {

namespace py = pybind11;
using c10::IValue;
using torch::jit::Stack;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// As in recording/ring/layout.py and protocol/states.py.
enum Word { ID, GROUP, SIGNATURE, STACK, SEQ, BATCH, ISSUED, CHECK, STARTED_AT, ENDED, GPU, STATE, WORDS };
enum State { SCHEDULED, STARTED, COMPLETED };
enum Flag { TIMED = 1, DETACHED = 2, END_IS_BOUND = 4 };
constexpr int64_t NONE = -1, FLAGS_SHIFT = 8, STATE_BITS = 16, SUM_MASK = (1LL << (63 - STATE_BITS)) - 1;
constexpr int RELAXED_CAPTURE = 2;
// No call has this key, so the Python tap's kernels can be registered under it.
constexpr auto PYTHON_TAP = c10::DispatchKey::TESTING_ONLY_GenericMode;
constexpr c10::DispatchKeySet BELOW_TAP(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);

#define NAME(name) [] { static PyObject* text = PyUnicode_InternFromString(#name); return py::handle(text); }()
#define GET(object, name) py::getattr(object, NAME(name))

template <class T>
T* address(py::handle number) {
  return number.is_none() ? nullptr : reinterpret_cast<T*>(PyLong_AsVoidPtr(number.ptr()));
}

int64_t number(py::handle value) { return PyLong_AsLongLong(value.ptr()); }

bool is_true(py::handle value) { return PyObject_IsTrue(value.ptr()) == 1; }

int64_t now_ns() { return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count(); }

// Quicker than pybind11's own call.
py::object call_python(py::handle function, PyObject* argument = nullptr) {
  PyObject* result = PyObject_Vectorcall(function.ptr(), &argument, argument != nullptr, nullptr);
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

c10::intrusive_ptr_target* capsule_of(const IValue& boxed) { return boxed.toObjectRef().getSlot(0).toCapsule().get(); }

// One of Gpu's events, or None.
struct Event {
  Event() = default;
  explicit Event(py::object from) : python(std::move(from)) {
    if (!python.is_none()) raw = address<void>(GET(python, value));
  }

  py::object python = py::none();
  void* raw = nullptr;
};

// A digest of all that a call's record depends on. Two calls share one by chance too seldom to matter.
struct Key {
  void add(uint64_t word) {
    auto product = __uint128_t(halves[0] ^ word) * 0x9E3779B97F4A7C15;
    halves[0] = uint64_t(product) ^ uint64_t(product >> 64) ^ halves[1];
    halves[1] = (halves[1] + word) * 0xD6E8FEB86659FD93 + 1;
  }
  py::bytes bytes() const { return {reinterpret_cast<const char*>(halves), sizeof(halves)}; }

  uint64_t halves[2] = {1, 1};
};

// The fields of compiled.Site.
struct Site {
  explicit Site(py::object from)
      : python(from), group(GET(from, group)), backend(GET(from, backend)), counted(GET(from, counted)),
        gpu(GET(from, gpu)), spare(GET(from, spare)), positions(py::cast<Numbers>(GET(from, positions))),
        size_codes(py::cast<Numbers>(GET(from, size_codes))), size(number(GET(from, size))),
        size_table(address<int64_t>(GET(from, size_table))), flags(number(GET(from, flags))),
        is_async(is_true(GET(from, is_async))), is_detached(is_true(GET(from, is_detached))),
        on_gpu(!gpu.is_none()) {
    if (on_gpu) device = GET(gpu, index);
  }

  using Numbers = std::vector<int64_t>;
  py::object python, group, backend, counted, gpu, spare, device;
  Numbers positions, size_codes;
  int64_t size, *size_table, flags;
  bool is_async, is_detached, on_gpu;
};

using Queue = std::pair<std::thread::id, void*>;  // A thread and a stream.

struct Call {
  std::shared_ptr<Site> site;
  int64_t id = 0, seq = 0, issued_ns = 0, flags = 0, gpu_ns = NONE;
  c10::SmallVector<void*, 2> written;
  void* stream = nullptr;
  Event start, end;
  std::optional<Queue> end_queue;  // Of a synchronous call, whose end event follows it at once.
  IValue boxed_work;
  WorkPtr work;
  bool is_accepted = false, is_held = true;
  py::object operation;  // Set once it has been handed over.
};
using CallPtr = std::shared_ptr<Call>;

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

// Where an operator has its arguments.
struct Places {
  int count, group, reduce_op, inputs, outputs;
};

bool is_plain(const at::Tensor& tensor) {
  return (tensor.is_cpu() || tensor.is_cuda()) && tensor.layout() == c10::kStrided && !tensor.is_nested() &&
         !tensor.key_set().has(c10::DispatchKey::Python) && tensor.has_storage();
}

template <class Visit>
void each_tensor(const IValue& value, const Visit& visit) {
  if (value.isTensor()) return visit(value.toTensor());
  for (const auto& item : value.toListRef()) each_tensor(item, visit);
}

// Returns false for what only the Python tap can read.
bool add_to_key(Key& key, const IValue& value) {
  if (value.isTensor()) {
    const auto& tensor = value.toTensor();
    if (!tensor.defined()) return true;
    if (!is_plain(tensor)) return false;
    key.add(int64_t(tensor.scalar_type()) << 32 | (tensor.get_device() + 1) << 16 | tensor.dim());
    for (auto size : tensor.sizes()) key.add(size);
  } else if (value.isList()) {
    key.add(value.toListRef().size());
    for (const auto& item : value.toListRef())
      if (!add_to_key(key, item)) return false;
  } else if (value.isInt() || value.isBool()) {
    key.add(value.isInt() ? value.toInt() : value.toBool());
  } else {
    return value.isNone();
  }
  return true;
}

// Returns the outermost frame's code, or null if the thread has no frame.
PyObject* add_frames(Key& key, PyThreadState* thread, PyObject* stop_at) {
  PyObject* code = nullptr;
  for (auto* frame = PyThreadState_GetFrame(thread); frame;) {
    code = reinterpret_cast<PyObject*>(PyFrame_GetCode(frame));
    Py_DECREF(code);
    key.add(intptr_t(code));
#if PY_VERSION_HEX >= 0x030B0000
    key.add(PyFrame_GetLasti(frame));
#else
    key.add(frame->f_lasti);
#endif
    auto* outer = code == stop_at ? nullptr : PyFrame_GetBack(frame);
    Py_DECREF(frame);
    frame = outer;
  }
  return code;
}

// A Work's time on the GPU, which is 0 if it is not timed. NONE unless it has ended well.
int64_t time_of(c10d::Work& work, bool is_timed) {
  try {
    if (!work.isCompleted()) return NONE;
    auto result = work.getFutureResult();
    if (result->completed() && result->value().toInt() != 0) return NONE;
    return is_timed ? int64_t(work.getDuration() * 1e6) : 0;
  } catch (const std::exception&) {
    return NONE;
  }
}

thread_local std::optional<Key> last_key;  // Of this thread's latest call, if it can have one.

class Tap {
 public:
  // `python` is a compiled.CompiledTap.
  explicit Tap(py::object python)
      : python_(python), world_(GET(python, world)), aborter_(GET(python, aborter)),
        recorder_(GET(python, recorder)), ring_(GET(recorder_, ring)), sites_(GET(ring_, defined)),
        acquire_(GET(GET(ring_, lock), acquire)), release_(GET(GET(ring_, lock), release)),
        by_address_(GET(GET(world_, works), by_address)), channel_(GET(python, channel)),
        kernel_code_(GET(python, kernel_code)), thread_entry_(GET(python, thread_entry)),
        current_stream_(GET(python, current_stream)), head_(address<int64_t>(GET(python, head))),
        records_(address<int64_t>(GET(python, records))), capacity_(number(GET(ring_, capacity))),
        size_entries_(number(GET(python, size_entries))), size_step_(number(GET(python, size_step))),
        raw_calls_(address<int64_t>(GET(python, raw_calls))), claim_(address<void(void*, int)>(GET(python, claim))) {
    auto main = PyLong_AsUnsignedLong(GET(python, main_thread).ptr());
    for (auto* it = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); it; it = PyThreadState_Next(it))
      if (it->thread_id == main) main_thread_ = it;
  }

  void use_driver(const std::array<intptr_t, sizeof(Driver) / sizeof(intptr_t)>& functions) {
    std::memcpy(&driver_, functions.data(), sizeof(driver_));
  }

  // Returns false, with nothing issued, if the call is for the Python tap.
  bool issue(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack, const Places& places) {
    CallPtr call;
    Event end;
    guarded([&] {
      call = begin(&stack[stack.size() - places.count], places);
      if (call && call->site->on_gpu && !call->site->is_async) end = spare_event(*call->site);
    });
    if (!call) return false;
    bool has_end = false;
    try {
      py::gil_scoped_release released;
      Claim claim(claim_);
      op.redispatchBoxed(keys & BELOW_TAP, &stack);
      has_end = end.raw && !driver_.record(end.raw, call->stream);
    } catch (const std::exception& error) {
      give_back(*call->site, end);
      auto* of_torch = dynamic_cast<const c10::Error*>(&error);
      auto* message = of_torch ? of_torch->what_without_backtrace() : error.what();
      guarded([&] { GET(python_, note_raised)(call->site->python, hand_over(call), message); });
      throw;
    }
    if (has_end && call->is_held) {
      call->end = std::move(end);
      call->end_queue = Queue{std::this_thread::get_id(), call->stream};
      call->is_accepted = true;
    } else {
      give_back(*call->site, end);
      guarded([&] { accept(call, op.schema().returns().empty() ? IValue() : stack.back()); });
    }
    return true;
  }

  // Calls `wait` if the operation of this Work or tensor is held here. Returns whether that was all to do.
  template <class Wait>
  bool wait_for(void* awaited, const Wait& wait) {
    auto found = awaitable_.find(awaited);
    if (found == awaitable_.end()) return false;
    CallPtr call = found->second;
    if (!call->is_held) return hand_over(call), false;  // Another thread is handing it over: wait for that.
    bool is_bound = call->site->on_gpu && call->id + 1 != *head_;
    call->flags = (call->flags & ~DETACHED) | (is_bound ? END_IS_BOUND : 0);
    update_open(*call);
    try {
      wait();
    } catch (const std::exception&) {
      guarded([&] { hand_over(call); });
      throw;
    }
    guarded([&] {
      if (call->is_held) call->site->on_gpu ? end_wait_on_gpu(call) : end_wait_on_host(*call);
      if (!call->operation) return;
      auto operation = hand_over(call);
      // A second wait only queues on a GPU. On Gloo it may copy the result again, so Python must not make one.
      if (!call->site->on_gpu) GET(recorder_, finish)(operation);
    });
    return !call->operation || !call->site->on_gpu;
  }

  bool python_awaits_tensors() const { return PyDict_Size(by_address_.ptr()) > 0; }

  bool has_gpu_work() const {
    return std::any_of(held_.begin(), held_.end(), [](auto& each) { return each.second->site->on_gpu; });
  }

  // Completes what this GPU has run. Returns the anchor's time, put later as in Gpu.fired_at if need be.
  int64_t complete_on(py::object gpu, bool leaves_oldest, py::object anchor, int64_t anchor_ns) {
    struct Question {
      CallPtr call;
      void *start, *end;
      std::optional<Queue> queue;
      WorkPtr work;
      int64_t gpu_ns, since_ns = NONE;
    };
    std::vector<Question> questions;
    for (auto& call : held_ | std::views::values)
      if (call->is_accepted && call->site->gpu.is(gpu) && !std::exchange(leaves_oldest, false))
        questions.push_back({call, call->start.raw, call->end.raw, call->end_queue, call->work, call->gpu_ns});
    if (questions.empty()) return anchor_ns;
    void *from = Event(anchor).raw, *context = address<void>(GET(GET(gpu, context), value));
    {
      // As Gpu.current, but the GIL changes hands only once. Each time can cost the program 0.1 ms.
      py::gil_scoped_release released;
      if (driver_.push(context)) return anchor_ns;
      int mode = RELAXED_CAPTURE;
      driver_.swap_capture_mode(&mode);
      std::optional<Queue> fired;  // What one thread puts on one stream ends in order.
      for (auto& it : questions | std::views::reverse) {
        if (it.work) it.gpu_ns = time_of(*it.work, it.start);
        else if (it.end && it.start) it.gpu_ns = elapsed(it.start, it.end);
        else if (it.end && ((it.queue && it.queue == fired) || !driver_.query(it.end))) fired = it.queue, it.gpu_ns = 0;
        if (it.gpu_ns != NONE && it.start) it.since_ns = elapsed(from, it.start);
      }
      driver_.swap_capture_mode(&mode);
      driver_.pop(&context);
    }
    for (auto& it : questions)
      if (it.since_ns != NONE) anchor_ns = std::max(anchor_ns, it.call->issued_ns - it.since_ns);
    int64_t now = now_ns(), count = 0;
    for (auto& it : questions) {
      if (it.gpu_ns == NONE || (it.start && it.since_ns == NONE) || !it.call->is_held) continue;
      int64_t started = it.start ? anchor_ns + it.since_ns : 0;
      if (it.start && !it.end) {  // It then took its turn on the library's stream.
        auto& counted = it.call->site->counted;
        started = std::max(started, std::min(number(GET(counted, ended_ns)), now - it.gpu_ns));
        py::setattr(counted, NAME(ended_ns), py::int_(started + it.gpu_ns));
      }
      complete(*it.call, started, started ? started + it.gpu_ns : now, it.gpu_ns);
      ++count;
    }
    count_finished(count);
    if (std::ranges::any_of(questions, [](auto& it) { return bool(it.work); })) {
      py::gil_scoped_release released;  // These are the last references to the Works.
      for (auto& it : questions) it.work.reset();
    }
    return anchor_ns;
  }

  void hand_over_before(int64_t id) {
    while (!held_.empty() && held_.begin()->first < id) hand_over(held_.begin()->second);
  }

  void hand_over_work(c10d::Work* work) {
    if (auto found = awaitable_.find(work); found != awaitable_.end()) guarded([&] { hand_over(found->second); });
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

  // The ring's lock. An abort's signal raises nothing while it is held.
  struct Lock {
    explicit Lock(Tap& tap) : tap(tap) { call_python(tap.acquire_); }
    ~Lock() { Py_XDECREF(PyObject_CallNoArgs(tap.release_.ptr())); }
    Tap& tap;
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
    key.add(intptr_t(&places));
    for (int at = 0; at < places.count; ++at) {
      if (at == places.group) key.add(intptr_t(capsule_of(arguments[at])));
      else if (at == places.reduce_op) key.add(static_cast<c10d::ReduceOp*>(capsule_of(arguments[at]))->op_);
      else if (!add_to_key(key, arguments[at])) return nullptr;
    }
    auto* thread = PyThreadState_Get();
    auto* outermost = add_frames(key, thread, kernel_code_.ptr());
    if (thread != main_thread_) {  // As in stacks.continuation.
      bool is_autograd = outermost != thread_entry_.ptr() && main_thread_;
      key.add(is_autograd ? NONE : PyThreadState_GetID(thread));
      if (is_autograd) add_frames(key, main_thread_, kernel_code_.ptr());
    }
    PyObject* site = PyDict_GetItem(sites_.ptr(), key.bytes().ptr());
    last_key = key;
    return site ? *static_cast<std::shared_ptr<Site>*>(PyCapsule_GetPointer(site, nullptr)) : nullptr;
  }

  bool admits(const Site& site) const {
    return is_true(GET(recorder_, on)) && GET(aborter_, refusing).is_none() && !is_true(GET(site.group, broken)) &&
           !is_true(GET(world_, batching)) && GET(site.backend, counted).is(site.counted) &&
           !GET(site.group, target).is_none();
  }

  CallPtr begin(IValue* arguments, const Places& places) {
    auto site = find_site(arguments, places);
    if (!site) return nullptr;
    // `append` has the gate, but the steps before it can block or be seen, so they need it too.
    bool is_checked = !GET(world_, checks).is_none();
    if ((is_checked || site->flags & TIMED) && !admits(*site)) return nullptr;
    auto call = std::make_shared<Call>();
    call->site = site;
    call->flags = site->flags;
    if (site->on_gpu) {
      call->stream = current_stream(*site);
      if (is_capturing(call->stream)) return nullptr;
    }
    if (raw_calls_ && raw_calls_[0] != raw_calls_[1]) GET(python_, record_raw_calls)();
    if (is_checked) {
      IValue first;
      if (places.inputs != NONE)
        each_tensor(arguments[places.inputs], [&](const at::Tensor& it) { first = first.isNone() ? it : first; });
      GET(python_, note_collective)(site->python, torch::jit::toPyObject(first));
    }
    if (places.outputs != NONE)
      each_tensor(arguments[places.outputs], [&](const at::Tensor& it) { call->written.push_back(it.data_ptr()); });
    call->issued_ns = now_ns();
    if (call->flags & TIMED) call->start = record(*site, call->stream);
    if (!append(call)) {
      give_back(*site, call->start);
      return nullptr;
    }
    if (auto target = GET(site->group, boxed_target); !target.is_none())
      arguments[places.group] = py::cast<torch::jit::Object&>(target)._ivalue();
    return call;
  }

  bool append(const CallPtr& call) {
    Lock lock(*this);
    const Site& site = *call->site;
    auto seqs = GET(site.counted, seqs);
    call->seq = number(PyDict_GetItem(seqs.ptr(), channel_.ptr())) + 1;
    // Only now, because recording an event waits while the launch queue is full, and an abort may have come.
    if (!admits(site) || sizes_differ(site, call->seq)) return false;
    PyDict_SetItem(seqs.ptr(), channel_.ptr(), py::int_(call->seq).ptr());
    call->id = *head_;
    int64_t* words = records_ + call->id % capacity_ * WORDS;
    const int64_t fixed[] = {
        call->id, site.positions[0], site.positions[1], site.positions[2], call->seq, NONE, call->issued_ns};
    std::copy(std::begin(fixed), std::end(fixed), words);
    words[CHECK] = std::accumulate(std::begin(fixed), std::end(fixed), int64_t(0));
    update_open(*call);
    __atomic_store_n(head_, call->id + 1, __ATOMIC_RELEASE);
    py::setattr(ring_, NAME(head), py::int_(call->id + 1));
    held_.emplace_hint(held_.end(), call->id, call);
    return true;
  }

  // As SizeTable does for a collective. The first code is this rank's.
  bool sizes_differ(const Site& site, int64_t seq) const {
    for (size_t index = 0; index < site.size_codes.size(); ++index) {
      int64_t code = (uint64_t(site.size_codes[index]) + uint64_t(seq) * size_step_) & INT64_MAX;
      int64_t* entry = site.size_table + code % size_entries_ * 2;
      if (index == 0) {
        entry[1] = code ^ site.size;
        __atomic_store_n(entry, code, __ATOMIC_SEQ_CST);
      } else if (__atomic_load_n(entry, __ATOMIC_SEQ_CST) == code && (entry[1] ^ code) != site.size) {
        return true;
      }
    }
    return false;
  }

  void accept(const CallPtr& call, const IValue& result) {
    const Site& site = *call->site;
    auto* work = result.isObject() ? static_cast<c10d::Work*>(capsule_of(result)) : nullptr;
    // Python records a synchronous end event that has failed here, and has Gloo's callback for an asynchronous end.
    if (!call->is_held || !work || site.on_gpu != site.is_async) {
      auto operation = hand_over(call);
      GET(python_, note_accepted)(site.python, operation, torch::jit::toPyObject(work ? result : IValue()));
      return;
    }
    call->boxed_work = result;
    call->work = WorkPtr::reclaim_copy(work);
    call->is_accepted = true;
    awaitable_[call->work.get()] = call;
    if (site.is_async)
      for (void* each : call->written) awaitable_[each] = call;
    if (site.is_detached) {
      call->flags |= DETACHED;
      update_open(*call);
    }
  }

  // A Work keeps its tensors alive, so from here on an event shows the end, unless it has come already.
  void end_wait_on_gpu(const CallPtr& call) {
    const Site& site = *call->site;
    void* stream = current_stream(site);
    WorkPtr work = call->work;
    if (!work) return;  // Another thread has waited for it too.
    if (is_capturing(stream)) return void(hand_over(call));
    bool is_over;
    int64_t gpu_ns;
    {
      py::gil_scoped_release released;
      is_over = work->isCompleted();
      gpu_ns = is_over ? time_of(*work, site.flags & TIMED) : NONE;
    }
    if (is_over && gpu_ns == NONE) return void(hand_over(call));
    Event end = is_over ? Event() : record(site, stream);
    if (!call->is_held) return give_back(site, end);
    call->gpu_ns = gpu_ns;
    call->end = end;
    drop_work(*call);
  }

  void end_wait_on_host(Call& call) {
    complete(call, call.issued_ns, now_ns(), 0);
    count_finished(1);
  }

  void complete(Call& call, int64_t started, int64_t ended, int64_t gpu_ns) {
    update(call, COMPLETED, started, ended, gpu_ns);
    give_back(*call.site, call.start);
    give_back(*call.site, call.end);
    call.is_held = false;
    held_.erase(call.id);
    drop_work(call);
  }

  void count_finished(int64_t count) {
    py::setattr(recorder_, NAME(finished), py::int_(number(GET(recorder_, finished)) + count));
  }

  py::object hand_over(CallPtr call) {
    Lock lock(*this);
    if (!call->is_held) return call->operation ? call->operation : py::none();
    call->is_held = false;
    call->operation = py::none();
    held_.erase(call->id);
    auto at_end = c10::make_scope_exit([&] { drop_work(*call); });
    auto work = torch::jit::toPyObject(call->boxed_work);
    py::tuple written(call->written.size());
    for (size_t at = 0; at < written.size(); ++at) written[at] = intptr_t(call->written[at]);
    call->operation = GET(python_, adopt)(call->site->python, call->id, call->seq, call->issued_ns, call->flags,
                                          written, intptr_t(call->stream), call->start.python, call->end.python,
                                          call->gpu_ns, work);
    return call->operation;
  }

  void drop_work(Call& call) {
    if (!call.work) return;
    awaitable_.erase(call.work.get());
    for (void* each : call.written)
      if (auto it = awaitable_.find(each); it != awaitable_.end() && it->second.get() == &call) awaitable_.erase(it);
    call.boxed_work = IValue();
    call.work.reset();
  }

  void update_open(const Call& call) {
    call.site->on_gpu ? update(call, SCHEDULED, 0, 0, 0) : update(call, STARTED, call.issued_ns, 0, 0);
  }

  void update(const Call& call, int64_t state, int64_t started, int64_t ended, int64_t gpu_ns) {
    int64_t* words = records_ + call.id % capacity_ * WORDS;
    if (words[ID] != call.id) return;
    state |= call.flags << FLAGS_SHIFT;
    state |= ((call.id + state + gpu_ns + started + ended) & SUM_MASK) << STATE_BITS;
    const int64_t changing[] = {started, ended, gpu_ns, state};
    std::copy(std::begin(changing), std::end(changing), words + STARTED_AT);
  }

  void* current_stream(const Site& site) const {
    return address<void>(call_python(current_stream_, site.device.ptr()));
  }

  bool is_capturing(void* stream) const {
    int status = 0;
    if (stream) {
      py::gil_scoped_release released;
      driver_.is_capturing(stream, &status);
    }
    return status;
  }

  static Event spare_event(const Site& site) {
    PyObject* spare = site.spare.ptr();
    Py_ssize_t count = PyList_GET_SIZE(spare);
    if (!count) return Event(GET(site.gpu, new_event)(bool(site.flags & TIMED)));
    Py_SET_SIZE(spare, count - 1);
    return Event(py::reinterpret_steal<py::object>(PyList_GET_ITEM(spare, count - 1)));
  }

  static void give_back(const Site& site, const Event& event) {
    if (event.raw) PyList_Append(site.spare.ptr(), event.python.ptr());
  }

  // As Gpu.record, which it leaves anything unusual to.
  Event record(const Site& site, void* stream) const {
    Event event = spare_event(site);
    int error;
    {
      py::gil_scoped_release released;
      error = driver_.record(event.raw, stream);
    }
    if (!error) return event;
    give_back(site, event);
    return Event(GET(site.gpu, record)(intptr_t(stream), bool(site.flags & TIMED)));
  }

  int64_t elapsed(void* start, void* end) const {
    float milliseconds;
    return driver_.elapsed(&milliseconds, start, end) ? NONE : std::max<int64_t>(milliseconds * 1e6, 0);
  }

  py::object python_, world_, aborter_, recorder_, ring_, sites_, acquire_, release_, by_address_, channel_;
  py::object kernel_code_, thread_entry_, current_stream_;
  int64_t *head_, *records_, capacity_, size_entries_, size_step_;
  volatile int64_t* raw_calls_;  // How many NCCL's plugin has seen, and how many of them are recorded.
  void (*claim_)(void*, int);
  PyThreadState* main_thread_ = nullptr;
  Driver driver_{};
  std::map<int64_t, CallPtr> held_;              // By id.
  std::unordered_map<void*, CallPtr> awaitable_;  // By Work, and by each address that it writes to.
};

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
  libraries.push_back(
      std::make_unique<torch::Library>(torch::Library::IMPL, space, c10::DispatchKey::BackendSelect, __FILE__, __LINE__));
  libraries.back()->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(kernel)));
}

// Work.wait. Whatever is left to do is done by `in_python`, which waits again and so raises any error again.
py::object wait_for_work(py::object original, py::object in_python, py::object work, py::args rest, py::kwargs named) {
  if (auto tap = current) {
    auto* awaited = py::cast<c10d::Work*>(work);
    py::object result;
    try {
      if (rest.empty() && named.empty() && tap->wait_for(awaited, [&] { result = call_python(original, work.ptr()); })) return result;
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
  py::class_<Tap, std::shared_ptr<Tap>>(module, "Tap", py::module_local())
      .def(py::init<py::object>())
      .def("use_driver", &Tap::use_driver)
      .def("has_gpu_work", &Tap::has_gpu_work)
      .def("complete_on", &Tap::complete_on)
      .def("hand_over_before", &Tap::hand_over_before);
  module.def("use", [](std::shared_ptr<Tap> tap) { current = tap; });
  module.def("last_key", [] { return last_key ? last_key->bytes() : py::bytes(); });
  module.def("site", [](py::object fields) {
    return py::capsule(new std::shared_ptr<Site>(std::make_shared<Site>(fields)),
                       [](void* site) { delete static_cast<std::shared_ptr<Site>*>(site); });
  });
  module.def("intercept", [](const std::string& name, int count, int group, int reduce_op, int inputs, int outputs) {
    intercept("c10d", name, Collective({count, group, reduce_op, inputs, outputs}));
  });
  module.def("intercept_wait_tensor", [] { intercept("_c10d_functional", "wait_tensor", WaitTensor()); });
  module.def("remove_kernels", [] { libraries.clear(); });
  module.def("wait", wait_for_work);
}
