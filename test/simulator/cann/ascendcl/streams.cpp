// Streams and events.
#include <map>

#include "acl.h"
#include "runtime/failures.h"

using namespace acl;

namespace {

auto& events = sim::immortal<std::map<const void*, sim::Event>>();
// After an abort torch_npu may make all of its streams anew, and it never destroys the old ones.
std::array<bool, sim::kDevices> may_reuse_streams{};

sim::Event& event_of(const void* handle) {
  auto found = events.find(handle);
  require(found != events.end(), "the event is unknown or has been destroyed");
  return found->second;
}

}  // namespace

extern "C" {

int32_t aclrtCreateStream(aclrtStream* raw) {
  return call_in_context(__func__, [&] {
    static std::array<int, sim::kDevices> created{};
    int device = sim::current_device();
    require(created[device] < kHostStreamId || may_reuse_streams[device], "a simulated device has at most ",
            kHostStreamId, " streams");
    *raw = reinterpret_cast<aclrtStream>(sim::raw_stream(sim::Stream::of(device, created[device]++ % kHostStreamId)));
  });
}

int32_t aclrtCreateStreamWithConfig(aclrtStream* raw, uint32_t, uint32_t) { return aclrtCreateStream(raw); }

int32_t aclrtSynchronizeStream(aclrtStream raw) {
  return call_in_context(__func__, [&] { sim::synchronize(stream_of(raw), "stream"); });
}

int32_t aclrtSynchronizeStreamWithTimeout(aclrtStream raw, int32_t) { return aclrtSynchronizeStream(raw); }

int32_t aclrtDeviceTaskAbort(int32_t device, uint32_t) {
  return call(__func__, [&] { sim::abort_tasks(device), may_reuse_streams[device] = true; });
}

int32_t aclrtStreamQuery(aclrtStream raw, int* is_busy) {
  return call(__func__, [&] { *is_busy = !sim::poll(stream_of(raw)); });
}

int32_t aclrtCreateEventExWithFlag(void** event, uint32_t) {
  return call_in_context(__func__, [&] {
    static uint64_t last = 0x5900'0000'0000;
    events[*event = reinterpret_cast<void*>(last += 16)].device = sim::current_device();
  });
}

int32_t aclrtCreateEventWithFlag(void** event, uint32_t flag) { return aclrtCreateEventExWithFlag(event, flag); }

int32_t aclrtDestroyEvent(void* event) {
  return call(__func__, [&] { require(events.erase(event), "the event is unknown or has been destroyed"); });
}

// These two have left torch_npu's task queue by now, so no later launch can overtake them.
int32_t aclrtRecordEvent(void* event, aclrtStream raw) {
  return call_in_context(__func__, [&] {
    sim::Stream stream = stream_of(raw);
    sim::throw_if_stopped(stream.device());
    event_of(event) = sim::record_event(stream);
    sim::drain_host_queue(stream.device());
  });
}

int32_t aclrtStreamWaitEvent(aclrtStream raw, void* event) {
  return call_in_context(__func__, [&] {
    sim::Stream stream = stream_of(raw);
    sim::wait_event(stream, event_of(event));
    sim::drain_host_queue(stream.device());
  });
}

int32_t aclrtQueryEventStatus(void* event, int* is_complete) {
  return call(__func__, [&] { *is_complete = sim::poll(event_of(event)); });
}

int32_t aclrtSynchronizeEvent(void* event) {
  return call(__func__, [&] { sim::synchronize(event_of(event), "event"); });
}
}
