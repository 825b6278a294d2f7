#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>

#include "backend/backend.h"

namespace backend {
namespace {

#if TORCH_MINOR >= 9
using AllocatorBase = c10::DeviceAllocator;
#else
using AllocatorBase = c10::Allocator;
#endif

struct DeviceAllocator final : AllocatorBase {
  c10::DataPtr allocate(size_t size) override {
    int device = sim::current_device();
    void* data = sim::allocate(device, size);
    return {data, data, sim::release, c10::Device(kNpu, device)};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    auto source = sim::find_block(from), target = sim::find_block(to);
    if (!source || !target) return;
    sim::launch_inline(sim::current_stream(target->device), "a storage copy",
                       {{source, source->data, size}, {target, target->data, size, true}});
    std::memcpy(to, from, size);
  }

  c10::DeleterFnPtr raw_deleter() const override { return sim::release; }

#if TORCH_MINOR >= 9
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = sim::usage(device).live;
    stats.allocated_bytes[0].peak = sim::usage(device).peak;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    sim::record_stream(data.get(), from_torch(stream));
  }

  bool initialized() override { return sim::initialized(); }
  void emptyCache(c10::MempoolId_t) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex device) override { sim::reset_peak(device); }
#endif
};

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = sim::allocate(sim::kPinned, size);
    return {data, data, sim::release, c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

const bool registered = (c10::SetAllocator(kNpu, device_allocator()), true);

}  // namespace

c10::Allocator* device_allocator() {
  static auto& allocator = sim::immortal<DeviceAllocator>();
  return &allocator;
}

c10::Allocator* pinned_allocator() {
  static auto& allocator = sim::immortal<PinnedAllocator>();
  return &allocator;
}

}  // namespace backend
