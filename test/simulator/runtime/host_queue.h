// torch_npu's host-side task queue, which a raw launch overtakes unless `npu_stream` was just read.
#pragma once

#include <optional>

#include "runtime/streams.h"

namespace sim {

void note_host_queued(Stream stream);
// Fails the queue if a test has asked for that at this operation.
void note_torch_operation(int device, const std::string& name);
void drain_host_queue(int device);
void check_host_queue_is_drained(Stream stream, const std::string& launch_name);

uint64_t raw_stream(Stream stream);
// The value of `npu_stream`. As in torch_npu, reading it drains the current device's queue only.
uint64_t read_raw_stream(Stream stream);
std::optional<Stream> stream_from_raw(const void* raw);

}  // namespace sim
