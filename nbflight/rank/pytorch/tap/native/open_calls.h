// The calls that compiled code follows. Each one either ends well here, or is handed over to Python.

#pragma once

#include <c10/util/ScopeExit.h>

#include <chrono>
#include <map>
#include <ranges>

#include "ring.h"

inline int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

// A Work's time on the GPU, which is 0 if it is not timed. NONE unless it has ended well.
inline int64_t time_of(c10d::Work& work, bool is_timed) {
  try {
    if (!work.isCompleted()) return NONE;
    auto result = work.getFutureResult();
    if (result->completed() && result->value().toInt() != 0) return NONE;
    return is_timed ? int64_t(work.getDuration() * 1e6) : 0;
  } catch (const std::exception&) {
    return NONE;
  }
}

class OpenCalls {
 public:
  // `tap` is a compiled.CompiledTap.
  OpenCalls(py::object tap, Ring& ring) : tap_(tap), ring_(ring), finished_(GET(tap, recorder), "finished") {}

  void hold(const CallPtr& call) { held_.emplace_hint(held_.end(), call->id, call); }

  void follow_work(const CallPtr& call, const c10::IValue& boxed, c10d::Work* work) {
    call->boxed_work = boxed;
    call->work = WorkPtr::reclaim_copy(work);
    awaitable_[work] = call;
    if (call->site->is_async)
      for (void* each : call->written) awaitable_[each] = call;
  }

  // By its Work, or by an address that it writes to.
  CallPtr find(void* awaited) const {
    auto found = awaitable_.find(awaited);
    return found == awaitable_.end() ? nullptr : found->second;
  }

  bool has_gpu_work() const {
    return std::ranges::any_of(held_, [](auto& each) { return bool(each.second->site->gpu); });
  }

  // A Work keeps its tensors alive, so from here on an event shows the end, unless it has come already.
  void end_wait_on_gpu(const CallPtr& call) {
    Gpu& gpu = *call->site->gpu;
    void* stream = gpu.current_stream();
    WorkPtr work = call->work;
    if (!work) return;  // Another thread has waited for it too.
    if (gpu.is_capturing(stream)) return void(hand_over(call));
    bool is_over;
    int64_t gpu_ns;
    {
      py::gil_scoped_release released;
      is_over = work->isCompleted();
      gpu_ns = is_over ? time_of(*work, call->flags & TIMED) : NONE;
    }
    if (is_over && gpu_ns == NONE) return void(hand_over(call));
    Event end = is_over ? Event() : gpu.record(stream);
    if (!call->is_held) return gpu.give_back(end);
    call->gpu_ns = gpu_ns;
    call->end = end;
    drop_work(*call);
  }

  void end_wait_on_host(Call& call) {
    complete(call, call.issued_ns, now_ns(), 0);
    count_finished(1);
  }

  // Completes what this GPU has run. Returns the anchor's time, put later as in Gpu.fired_at if need be.
  int64_t complete_on(const Gpu& gpu, bool leaves_oldest, py::object anchor, int64_t anchor_ns) {
    std::vector<Question> questions;
    for (auto& call : held_ | std::views::values)
      if (call->is_accepted && call->site->gpu.get() == &gpu && !std::exchange(leaves_oldest, false))
        questions.push_back({call, call->start.raw, call->end.raw, call->end_queue, call->work, call->gpu_ns});
    if (questions.empty()) return anchor_ns;
    gpu.ask_without_gil([&, from = Event(anchor).raw] { answer(questions, gpu, from); });
    for (auto& it : questions)
      if (it.since_ns != NONE) anchor_ns = std::max(anchor_ns, it.call->issued_ns - it.since_ns);
    int64_t now = now_ns(), count = 0;
    for (auto& it : questions) {
      if (it.gpu_ns == NONE || (it.start && it.since_ns == NONE) || !it.call->is_held) continue;
      int64_t started = it.start ? anchor_ns + it.since_ns : 0;
      if (it.start && !it.end) {  // It then took its turn on the library's stream.
        Slot& ended_ns = it.call->site->ended_ns;
        started = std::max(started, std::min(number(ended_ns.get()), now - it.gpu_ns));
        ended_ns.set(started + it.gpu_ns);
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

  // Returns its Operation, or None if it has ended here.
  py::object hand_over(CallPtr call) {
    Ring::Lock lock(ring_);
    if (!call->is_held) return call->operation ? call->operation : py::none();
    call->is_held = false;
    call->operation = py::none();
    held_.erase(call->id);
    auto at_end = c10::make_scope_exit([&] { drop_work(*call); });
    auto work = torch::jit::toPyObject(call->boxed_work);
    py::tuple written(call->written.size());
    for (size_t at = 0; at < written.size(); ++at) written[at] = intptr_t(call->written[at]);
    call->operation = GET(tap_, adopt)(call->site->python, call->id, call->seq, call->issued_ns, call->flags, written,
                                       intptr_t(call->stream), call->start.python, call->end.python, call->gpu_ns,
                                       work);
    return call->operation;
  }

  void hand_over_before(int64_t id) {
    while (!held_.empty() && held_.begin()->first < id) hand_over(held_.begin()->second);
  }

 private:
  // A copy of what may be read of a call without the GIL.
  struct Question {
    CallPtr call;
    void *start, *end;
    std::optional<Queue> queue;
    WorkPtr work;
    int64_t gpu_ns, since_ns = NONE;
  };

  static void answer(std::vector<Question>& questions, const Gpu& gpu, void* anchor) {
    std::optional<Queue> fired;  // What one thread puts on one stream ends in order.
    for (auto& it : questions | std::views::reverse) {
      if (it.work) {
        it.gpu_ns = time_of(*it.work, it.start);
      } else if (it.end && it.start) {
        it.gpu_ns = gpu.elapsed_ns(it.start, it.end);
      } else if (it.end && ((it.queue && it.queue == fired) || !gpu.driver.query(it.end))) {
        fired = it.queue;
        it.gpu_ns = 0;
      }
      if (it.gpu_ns != NONE && it.start) it.since_ns = gpu.elapsed_ns(anchor, it.start);
    }
  }

  void complete(Call& call, int64_t started, int64_t ended, int64_t gpu_ns) {
    ring_.update(call, COMPLETED, started, ended, gpu_ns);
    if (auto& gpu = call.site->gpu) {
      gpu->give_back(call.start);
      gpu->give_back(call.end);
    }
    call.is_held = false;
    held_.erase(call.id);
    drop_work(call);
  }

  void count_finished(int64_t count) { finished_.set(number(finished_.get()) + count); }

  void drop_work(Call& call) {
    if (!call.work) return;
    awaitable_.erase(call.work.get());
    for (void* each : call.written)
      if (auto it = awaitable_.find(each); it != awaitable_.end() && it->second.get() == &call) awaitable_.erase(it);
    call.boxed_work = c10::IValue();
    call.work.reset();
  }

  py::object tap_;
  Ring& ring_;
  Slot finished_;
  std::map<int64_t, CallPtr> held_;  // By id.
  std::unordered_map<void*, CallPtr> awaitable_;
};
