// What the calls of CANN's runtime share. Only the real torch_npu makes most of them.
#pragma once

#include "cann/descriptors.h"
#include "runtime/host_queue.h"
#include "runtime/ledger.h"

namespace acl {

using cann::Refusal;
using cann::require;

constexpr int32_t kNoContext = 107002, kOutOfMemory = 207001;
// Serves the blocking copies, which no stream that the caller knows is ordered with.
constexpr int kHostStreamId = sim::kStreamsPerDevice - 1;

inline void note_call(const char* name) {
  sim::enter_runtime();
  sim::count("runtime_calls", name);
}

template <class Body>
int32_t call(const char* name, Body body) {
  note_call(name);
  return cann::entry_point(name, body);
}

// The same, for a call that needs this thread to have set a device.
template <class Body>
int32_t call_in_context(const char* name, Body body) {
  return call(name, [&] {
    if (!sim::thread_is_bound()) throw Refusal{kNoContext, "this thread has not set a device"};
    sim::use_device();
    body();
  });
}

inline sim::Stream stream_of(aclrtStream raw) {
  auto stream = sim::stream_from_raw(raw);
  require(stream.has_value(), "the stream was not made by aclrtCreateStream");
  return *stream;
}

}  // namespace acl
