// Queues of work, and who knows how far each has got.
//
// Every piece of work gets the next tick of its stream. Each stream, and the host, holds a clock: the
// latest tick of every stream that it is certain to come after. Events and synchronisations merge clocks.
// Work may have run without anyone's clock saying so, and the checks look only at the clocks, so their
// verdict does not depend on when the work happened to run.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "runtime/process.h"

namespace sim {

// The default stream, the largest pool, and the few more that the real torch_npu makes.
constexpr int kStreamsPerDevice = 44;
constexpr int kStreams = kDevices * kStreamsPerDevice;
// What torch adds to the id of a stream that it was given as a raw handle.
constexpr int kExternalIds = 64;

struct Stream {
  int index;
  bool is_external = false;

  static Stream of(int device, int64_t id);
  int device() const { return index / kStreamsPerDevice; }
  int id() const { return index % kStreamsPerDevice; }
  int torch_id() const { return id() + is_external * kExternalIds; }
  std::string name() const { return text("npu:", device(), " stream ", id()); }
  bool operator==(const Stream& other) const { return index == other.index; }
};

struct Moment {
  Stream stream;
  uint64_t tick;
};

using Clock = std::array<uint64_t, kStreams>;
using Work = std::function<void()>;

struct Event {
  Clock clock{};
  int device = 0;
  bool was_polled = false;
  bool was_dropped = false;
};

struct Span;

Stream current_stream(int device);
void set_current_stream(Stream stream);
// The pool's streams are handed out in rotation, as torch_npu's are.
Stream new_stream(int device);

// Queues `work`, which may throw to signal a device fault. `deliver` runs once the host knows it is done.
Moment launch(Stream stream, const std::string& name, const std::vector<Span>& spans, Work work,
              Work deliver = {});
// For work that the caller does itself, right after this returns.
Moment launch_inline(Stream stream, const std::string& name, const std::vector<Span>& spans);

Event record_event(Stream stream);
void wait_event(Stream stream, const Event& event);
bool poll(Event& event);
bool poll(Stream stream);

// These count one host wait under `cause`, and throw if the device has failed.
void synchronize(const Event& event, const char* cause);
void synchronize(Stream stream, const char* cause);
void synchronize_device(int device);
// Ends the device's queued work without running it, so its results stay unwritten.
void abort_tasks(int device);
// Uncounted. Unnoticed failures become violations.
void finish_everything();

Moment latest(Stream stream);
bool host_is_after(Moment moment);
bool stream_is_after(Stream stream, Moment moment);

}  // namespace sim
