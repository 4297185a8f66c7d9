// A profiler plugin for NCCL 2.28 and later, all of which accept version 5 of the interface. It lists the calls
// that no tap has claimed, with a CUDA event after each launch. plugin.py reads the lists.
//
// It asks only for the events of NCCL's API, which come in the caller's thread and change nothing in how NCCL
// runs a collective. It takes no lock, calls no Python and returns no error.

#include <atomic>
#include <cstdint>
#include <cstring>
#include <ctime>
#include <utility>

constexpr int64_t MAX_CALLS = 8192, MAX_COMMUNICATORS = 4096;
enum EventType { GROUP_API = 1 << 8, COLLECTIVE_API = 1 << 9, P2P_API = 1 << 10 };

// The start of ncclProfilerEventDescr_v5_t.
struct Description {
  uint64_t type;
  void* parent;
  int rank;
  const char* op;
  size_t count;
  const char* dtype;
  union {
    struct { int root; void* stream; bool is_captured; } collective;
    struct { void* stream; bool is_captured; } p2p;
  };
};

// These four structures are also declared in plugin.py.
struct Communicator {
  std::atomic<int64_t> number;  // From 1. It is stored last, when the rest is valid.
  uint64_t id;                  // The same on all of its ranks.
  int64_t size, is_claimed;
};

struct Call {
  std::atomic<int64_t> number;    // As in Communicator.
  std::atomic<int64_t> launched;  // Its number again, once NCCL has launched it and `event` is valid.
  uint64_t id;                    // Of its communicator, as are `communicator` and `size`.
  int64_t communicator, size, count, time_ns, is_captured, previous, device;
  void *stream, *event, *own_event, *own_context;
  char op[32], dtype[32];
};

struct Driver {
  int (*context_of)(void* stream, void** context);
  int (*push)(void* context);
  int (*pop)(void** context);
  int (*device)(int* device);
  int (*create)(void** event, unsigned flags);
  int (*record)(void* event, void* stream);
  int (*destroy)(void* event);
};

struct State {
  std::atomic<int64_t> calls_seen;
  int64_t calls_read;
  std::atomic<int64_t> communicators_seen, claims;
  int64_t is_on;
  Driver driver;
  Communicator communicators[MAX_COMMUNICATORS];
  Call calls[MAX_CALLS];
};

namespace {

// NCCL's context for a communicator, since the list above is overwritten in time.
struct Context {
  std::atomic<bool> is_used;
  int64_t number, size;
  uint64_t id;
} contexts[MAX_COMMUNICATORS];

thread_local void* claimant;
thread_local int64_t latest;  // The number of the last call of this thread's open group call, or 0.

}  // namespace

extern "C" {
State nbflight_state;

// While a claim stands, a tap records what this thread does. The outermost counts, and ending one that never
// began does nothing.
void nbflight_claim(void* token, int begins) {
  if (claimant != (begins ? nullptr : token)) return;
  claimant = begins ? token : nullptr;
  nbflight_state.claims += begins ? 1 : -1;
}
}

namespace {

State& state = nbflight_state;

Call& call_numbered(int64_t number) { return state.calls[(number - 1) % MAX_CALLS]; }

int init(void** context, uint64_t id, int* mask, const char*, int, int size, int, void*) {
  *context = nullptr;
  if (!state.is_on) return 0;  // In a process that only inherited the environment.
  *mask = GROUP_API | COLLECTIVE_API | P2P_API;
  int64_t number = ++state.communicators_seen;
  auto& listed = state.communicators[(number - 1) % MAX_COMMUNICATORS];
  listed.id = id;
  listed.size = size;
  listed.is_claimed = state.claims > 0;  // Of any thread, since NCCL makes it in a thread of its own.
  listed.number = number;
  for (auto& free : contexts) {
    if (free.is_used.exchange(true)) continue;
    free.number = number;
    free.size = size;
    free.id = id;
    *context = &free;
    break;
  }
  return 0;
}

int finalize(void* context) {
  if (context) static_cast<Context*>(context)->is_used = false;
  return 0;
}

int start_event(void* context, void** handle, Description* event) {
  *handle = event->type == GROUP_API ? &state : nullptr;
  bool is_p2p = event->type == P2P_API;
  if (!context || claimant || !state.is_on || !(is_p2p || event->type == COLLECTIVE_API)) return 0;
  int64_t number = ++state.calls_seen;
  Call& call = call_numbered(number);
  call.number = 0;
  call.communicator = static_cast<Context*>(context)->number;
  call.size = static_cast<Context*>(context)->size;
  call.id = static_cast<Context*>(context)->id;
  call.count = event->count;
  call.stream = is_p2p ? event->p2p.stream : event->collective.stream;
  call.is_captured = is_p2p ? event->p2p.is_captured : event->collective.is_captured;
  call.previous = latest;
  strncpy(call.op, event->op ? event->op : "", sizeof(call.op) - 1);
  strncpy(call.dtype, event->dtype ? event->dtype : "", sizeof(call.dtype) - 1);
  timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  call.time_ns = now.tv_sec * 1000000000LL + now.tv_nsec;
  void* device_context = nullptr;
  int device = -1;
  if (!state.driver.context_of(call.stream, &device_context) && !state.driver.push(device_context)) {
    state.driver.device(&device);
    state.driver.pop(&device_context);
  }
  if (call.own_event && device_context != call.own_context) state.driver.destroy(std::exchange(call.own_event, nullptr));
  call.own_context = device_context;
  call.device = device;
  call.number = latest = number;
  return 0;
}

// Null if the driver refuses.
void* record_event(Call& call) {
  constexpr unsigned NO_TIMING = 2;
  const Driver& driver = state.driver;
  void* context = call.own_context;
  if (call.device < 0 || driver.push(context)) return nullptr;
  bool failed = !call.own_event && driver.create(&call.own_event, NO_TIMING);
  failed = failed || driver.record(call.own_event, call.stream);
  driver.pop(&context);
  return failed ? nullptr : call.own_event;
}

// The outermost group call has ended, so NCCL has launched its calls.
int stop_event(void* handle) {
  if (handle != &state) return 0;
  const Call* later = nullptr;
  for (int64_t number = latest; number && call_numbered(number).number == number; number = later->previous) {
    Call& call = call_numbered(number);
    bool is_alike = later && later->stream == call.stream && later->own_context == call.own_context;
    call.event = call.is_captured ? nullptr : is_alike ? later->event : record_event(call);
    call.launched = number;
    later = &call;
  }
  latest = 0;
  return 0;
}

int record_state(void*, int, void*) { return 0; }

}  // namespace

extern "C" {
const void* ncclProfiler_v5[] = {
    "nbflight", (void*)init, (void*)start_event, (void*)stop_event, (void*)record_state, (void*)finalize};
}
