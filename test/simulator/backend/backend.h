// What the parts of torch's PrivateUse1 backend share.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include "runtime/memory.h"

namespace backend {

constexpr auto kNpu = c10::DeviceType::PrivateUse1;

c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();

inline int index_or_current(c10::DeviceIndex index) { return index < 0 ? sim::current_device() : index; }
inline sim::Stream from_torch(c10::Stream stream) { return sim::Stream::of(stream.device_index(), stream.id()); }

// The operation that this thread is running on the CPU, if any. Its copies stand for its own reads and
// writes, and are not transfers.
inline thread_local const std::string* running_fallback = nullptr;

}  // namespace backend
