// Writes records as RingWriter does, and sizes as SizeTable does.

#pragma once

#include "call.h"

class Ring {
 public:
  // The ring's lock. An abort's signal raises nothing while it is held.
  struct Lock {
    explicit Lock(Ring& ring) : ring(ring) { call_python(ring.acquire_); }
    ~Lock() { Py_XDECREF(PyObject_CallNoArgs(ring.release_.ptr())); }
    Ring& ring;
  };

  // `tap` is a compiled.CompiledTap.
  Ring(py::object tap, py::object writer)
      : acquire_(GET(GET(writer, lock), acquire)), release_(GET(GET(writer, lock), release)),
        channel_(GET(tap, channel)), writers_head_(writer, "head"), head_(address<int64_t>(GET(tap, head))),
        records_(address<int64_t>(GET(tap, records))), capacity_(number(GET(writer, capacity))),
        size_entries_(number(GET(tap, size_entries))), size_step_(number(GET(tap, size_step))) {}

  bool is_latest(const Call& call) const { return call.id + 1 == *head_; }

  // With the lock. Returns false, with nothing recorded, if a peer has posted another size.
  bool append(Call& call) {
    const Site& site = *call.site;
    PyObject* seqs = site.seqs.get().ptr();
    call.seq = number(PyDict_GetItem(seqs, channel_.ptr())) + 1;
    if (sizes_differ(site, call.seq)) return false;
    PyDict_SetItem(seqs, channel_.ptr(), py::int_(call.seq).ptr());
    call.id = *head_;
    int64_t* words = words_of(call);
    const int64_t fixed[] = {
        call.id, site.positions[0], site.positions[1], site.positions[2], call.seq, NONE, call.issued_ns};
    std::ranges::copy(fixed, words);
    words[CHECK] = std::accumulate(std::begin(fixed), std::end(fixed), int64_t(0));
    update_open(call);
    __atomic_store_n(head_, call.id + 1, __ATOMIC_RELEASE);
    writers_head_.set(call.id + 1);
    return true;
  }

  void update_open(const Call& call) {
    call.site->gpu ? update(call, SCHEDULED, 0, 0, 0) : update(call, STARTED, call.issued_ns, 0, 0);
  }

  void update(const Call& call, int64_t state, int64_t started, int64_t ended, int64_t gpu_ns) {
    int64_t* words = words_of(call);
    if (words[ID] != call.id) return;
    state |= call.flags << FLAGS_SHIFT;
    state |= ((call.id + state + gpu_ns + started + ended) & SUM_MASK) << STATE_BITS;
    const int64_t changing[] = {started, ended, gpu_ns, state};
    std::ranges::copy(changing, words + STARTED_AT);
  }

 private:
  // As in recording/ring/layout.py.
  enum Word { ID, GROUP, SIGNATURE, STACK, SEQ, BATCH, ISSUED, CHECK, STARTED_AT, ENDED, GPU, STATE, WORDS };
  static constexpr int64_t FLAGS_SHIFT = 8, STATE_BITS = 16, SUM_MASK = (1LL << (63 - STATE_BITS)) - 1;

  int64_t* words_of(const Call& call) const { return records_ + call.id % capacity_ * WORDS; }

  // The first code is this rank's.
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

  py::object acquire_, release_, channel_;
  Slot writers_head_;
  int64_t *head_, *records_, capacity_, size_entries_, size_step_;
};
