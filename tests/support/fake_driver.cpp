// Stands in for libcuda.so.1. An event fires as it is recorded, unless `is_stuck` is set: then it never does.

#include <chrono>

struct Event {
  double fired_ms = 0;
  bool is_pending = false;
};
constexpr int NOT_READY = 600;

extern "C" {
int is_stuck, is_capturing, queries, queries_with_gil;
int PyGILState_Check() __attribute__((weak));

int cuEventCreate(Event** event, unsigned) { return *event = new Event, 0; }
int cuEventQuery(Event* event) {
  ++queries;
  queries_with_gil += PyGILState_Check && PyGILState_Check();
  return event->is_pending ? NOT_READY : 0;
}
int cuEventRecord(Event* event, void*) {
  std::chrono::duration<double, std::milli> now = std::chrono::steady_clock::now().time_since_epoch();
  return *event = {now.count(), is_stuck != 0}, 0;
}
int cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  *milliseconds = end->fired_ms - start->fired_ms;
  return cuEventQuery(start) | cuEventQuery(end);
}
int cuStreamIsCapturing(void*, int* status) { return *status = is_capturing, 0; }
int cuStreamGetCtx(void*, void** context) { return *context = &is_stuck, 0; }
int cuCtxPopCurrent_v2(void** context) { return *context = &is_stuck, 0; }
int cuCtxGetDevice(int* device) { return *device = 0; }
int cuCtxPushCurrent_v2() { return 0; }
int cuEventDestroy_v2() { return 0; }
int cuCtxSynchronize() { return 0; }
int cuDeviceGet() { return 0; }
int cuDeviceGetUuid() { return 0; }
int cuDevicePrimaryCtxRetain() { return 0; }
int cuThreadExchangeStreamCaptureMode() { return 0; }
}
