// Allocation and copies. torch_npu cuts many tensors out of each block that it gets here.
#include "runtime/memory.h"

#include <cstring>

#include "acl.h"
#include "runtime/failures.h"
#include "runtime/hazards.h"

using namespace acl;

namespace {

// Small, because it is the host's memory.
constexpr size_t kDeviceBytes = size_t(2) << 30;

enum Kind { kUpload = 1, kDownload = 2, kOnDevice = 3 };

size_t free_bytes() { return kDeviceBytes - sim::usage(sim::current_device()).live; }

sim::Span span_of(const void* address, size_t size, bool writes, bool on_device) {
  sim::Span span = sim::span_at(address, size, writes);
  bool is_on_device = span.block && span.block->device != sim::kPinned;
  require(is_on_device == on_device, writes ? "dst" : "src", on_device ? " is not" : " is", " in device memory");
  require(!span.block || span.data + size <= span.block->data + span.block->size, "the copy overruns its allocation");
  return span;
}

// Returns whether the host's side, if there is one, is pinned.
bool queue_copy(void* to, size_t capacity, const void* from, size_t size, int kind, sim::Stream stream) {
  require(kind == kUpload || kind == kDownload || kind == kOnDevice, "unknown kind of copy ", kind);
  require(size <= capacity, "count exceeds destMax");
  sim::throw_if_stopped(stream.device());
  if (size == 0) return true;
  sim::Span source = span_of(from, size, false, kind != kUpload), target = span_of(to, size, true, kind != kDownload);
  bool is_pinned = source.block && target.block;
  auto copy = [=] { std::memmove(to, from, size); };
  if (kind == kDownload) {
    sim::count_transfer("downloads", size, is_pinned);
    auto in_transit = std::make_shared<std::string>();
    sim::launch(
        stream, "a download", {source}, [=] { in_transit->assign(source.data, size); },
        [=] { in_transit->copy(target.data, size); });
  } else if (kind == kUpload) {
    sim::count_transfer("uploads", size, is_pinned);
    sim::Moment moment = sim::launch(stream, "an upload", {source, target}, copy);
    if (is_pinned) sim::watch_upload(source, moment, false);
  } else {
    sim::count_transfer("device_copies", size, false);
    sim::launch(stream, "a copy", {source, target}, copy);
  }
  return is_pinned;
}

int32_t release(const char* name, void* address) {
  return call(name, [&] {
    auto block = sim::find_block(address);
    require(block && block->data == address, "the address is not that of an allocation");
    sim::release(address);
  });
}

}  // namespace

extern "C" {

int32_t aclrtMalloc(void** address, size_t size, int) {
  return call_in_context(__func__, [&] {
    if (size > free_bytes()) throw Refusal{kOutOfMemory, "the simulated device is full"};
    *address = sim::allocate(sim::current_device(), size);
  });
}

int32_t aclrtMallocAlign32(void** address, size_t size, int policy) { return aclrtMalloc(address, size, policy); }

int32_t aclrtMallocHost(void** address, size_t size) {
  return call_in_context(__func__, [&] { *address = sim::allocate(sim::kPinned, size); });
}

int32_t aclrtFree(void* address) { return release(__func__, address); }
int32_t aclrtFreeHost(void* address) { return release(__func__, address); }

int32_t aclrtGetMemInfo(int, size_t* free, size_t* total) {
  return call_in_context(__func__, [&] { *free = free_bytes(), *total = kDeviceBytes; });
}

int32_t aclrtMemcpy(void* to, size_t capacity, const void* from, size_t size, int kind) {
  return call_in_context(__func__, [&] {
    sim::Stream stream = sim::Stream::of(sim::current_device(), kHostStreamId);
    queue_copy(to, capacity, from, size, kind, stream);
    sim::synchronize(stream, "copy");
  });
}

// With pageable memory it returns only when the copy is done.
int32_t aclrtMemcpyAsync(void* to, size_t capacity, const void* from, size_t size, int kind, aclrtStream raw) {
  return call_in_context(__func__, [&] {
    if (!queue_copy(to, capacity, from, size, kind, stream_of(raw))) sim::synchronize(stream_of(raw), "copy");
  });
}
}
