#include "runtime/host_queue.h"

#include <set>
#include <thread>

#include "runtime/failures.h"
#include "runtime/ledger.h"

namespace sim {
namespace {

// Above 32 bits, so that a handle passed as a C int is refused.
constexpr uint64_t kFirstRawStream = 0x5700'0000'0000;

// Kept by thread: another thread's operation may fall between a read and a launch without harm.
auto& queued_by = immortal<std::array<std::set<std::thread::id>, kStreams>>();

}  // namespace

void note_host_queued(Stream stream) {
  auto held = lock();
  throw_if_forced_to_stop(stream.device());
  if (is_on("late")) queued_by[stream.index].insert(std::this_thread::get_id());
  else throw_new_task_queue_error(stream.device());
}

void note_torch_operation(int device, const std::string& name) {
  if (auto failure = injected_failure(name, kInTaskQueue)) fail_task_queue(device, name + ": " + failure->message);
}

void drain_host_queue(int device) {
  auto held = lock();
  for (int id = 0; id < kStreamsPerDevice; ++id) queued_by[Stream::of(device, id).index].clear();
}

void check_host_queue_is_drained(Stream stream, const std::string& launch_name) {
  auto held = lock();
  if (queued_by[stream.index].contains(std::this_thread::get_id()))
    violation(text("stale stream: ", launch_name, " overtakes torch operations queued for ", stream.name(),
                   "; read npu_stream just before the launch, with its device current"));
}

uint64_t raw_stream(Stream stream) { return kFirstRawStream + stream.index; }

uint64_t read_raw_stream(Stream stream) {
  use_device();
  drain_host_queue(current_device());
  throw_new_task_queue_error(current_device());
  return raw_stream(stream);
}

std::optional<Stream> stream_from_raw(const void* raw) {
  uint64_t index = reinterpret_cast<uint64_t>(raw) - kFirstRawStream;
  return index < kStreams ? std::optional(Stream{int(index)}) : std::nullopt;
}

}  // namespace sim
