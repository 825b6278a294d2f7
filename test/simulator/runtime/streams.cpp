#include "runtime/streams.h"

#include <deque>
#include <utility>

#include "runtime/failures.h"
#include "runtime/hazards.h"
#include "runtime/host_queue.h"
#include "runtime/ledger.h"

namespace sim {
namespace {

// Bounds the memory that a stream holds if nothing ever needs its results.
constexpr size_t kQueueDepth = 1024;

struct Task {
  uint64_t tick;
  Work work;
};

struct Queue {
  Clock clock{};
  std::deque<Task> waiting, undelivered;
  uint64_t polled_at = 0;
};

auto& queues = immortal<std::array<Queue, kStreams>>();
Clock host_clock{};
thread_local std::array<int, kDevices> current_ids{};

void merge(Clock& into, const Clock& other) {
  for (int i = 0; i < kStreams; ++i) into[i] = std::max(into[i], other[i]);
}

void run_tasks(std::deque<Task>& tasks, Moment until) {
  while (!tasks.empty() && tasks.front().tick <= until.tick) {
    Task task = std::move(tasks.front());
    tasks.pop_front();
    try {
      if (!is_stopped(until.stream.device())) task.work();
    } catch (const std::exception& error) {
      stop_device(until.stream.device(), error.what());
    }
  }
}

void run_until(const Clock& clock) {
  for (int i = 0; i < kStreams; ++i) run_tasks(queues[i].waiting, {{i}, clock[i]});
}

void advance_host(const Clock& clock) {
  run_until(clock);
  merge(host_clock, clock);
  check_finished_uploads();
  for (int i = 0; i < kStreams; ++i) run_tasks(queues[i].undelivered, {{i}, host_clock[i]});
}

void advance_host_or_throw(const Event& event) {
  if (event.was_dropped) {
    violation("endless wait: the event's record was dropped after a task queue error");
    throw std::runtime_error("this wait would never end");
  }
  advance_host(event.clock);
  throw_if_stopped(event.device);
}

int pool_size() {
  const char* value = std::getenv("STREAMS_PER_DEVICE");
  return value && std::string(value) == "32" ? 32 : 8;
}

Moment next_tick(Stream stream) { return {stream, ++queues[stream.index].clock[stream.index]}; }

void enqueue(Moment moment, Work work, Work deliver) {
  Queue& queue = queues[moment.stream.index];
  if (work) queue.waiting.push_back({moment.tick, std::move(work)});
  if (deliver) queue.undelivered.push_back({moment.tick, std::move(deliver)});
  if (queue.waiting.size() > kQueueDepth) run_tasks(queue.waiting, {moment.stream, queue.waiting[0].tick});
  if (!is_on("late")) advance_host_or_throw({queue.clock, moment.stream.device()});
}

bool host_has_seen(const Clock& clock) {
  for (int i = 0; i < kStreams; ++i)
    if (clock[i] > host_clock[i]) return false;
  return true;
}

}  // namespace

Stream Stream::of(int device, int64_t id) {
  check_device(device);
  bool is_external = id >= kExternalIds;
  id -= is_external * kExternalIds;
  if (id < 0 || id >= kStreamsPerDevice) throw std::runtime_error(text("invalid stream id ", id));
  return {device * kStreamsPerDevice + int(id), is_external};
}

Stream current_stream(int device) {
  check_device(device);
  return Stream::of(device, current_ids[device]);
}

void set_current_stream(Stream stream) { current_ids[stream.device()] = stream.torch_id(); }

Stream new_stream(int device) {
  auto held = lock();
  use_device();
  check_device(device);
  static std::array<unsigned, kDevices> handed_out{};
  count("streams", "taken");
  return Stream::of(device, 1 + handed_out[device]++ % pool_size());
}

Moment launch(Stream stream, const std::string& name, const std::vector<Span>& spans, Work work, Work deliver) {
  auto held = lock();
  use_device();
  for (const Span& span : spans)
    if (span.block && span.writes) span.block->is_unsafe = false;
    else if (span.block && span.block->is_unsafe) throw std::runtime_error("There is unsafe data in the input tensor.");
  Moment moment = next_tick(stream);
  for (const Span& span : spans) note_access(span, moment, name);
  // The copy of `spans` keeps the bytes alive, so that an early free is a violation and not a crash.
  enqueue(moment, work ? Work([spans, work] { work(); }) : Work(), std::move(deliver));
  return moment;
}

Moment launch_inline(Stream stream, const std::string& name, const std::vector<Span>& spans) {
  auto held = lock();
  Moment moment = launch(stream, name, spans, {});
  run_tasks(queues[stream.index].waiting, moment);
  return moment;
}

Event record_event(Stream stream) {
  auto held = lock();
  use_device();
  note_host_queued(stream);
  count("events", "recorded");
  return {queues[stream.index].clock, stream.device(), false, task_queue_drops(stream.device())};
}

void wait_event(Stream stream, const Event& event) {
  auto held = lock();
  use_device();
  note_host_queued(stream);
  count("events", "waited_for");
  merge(queues[stream.index].clock, event.clock);
  enqueue(next_tick(stream), [clock = event.clock] { run_until(clock); }, {});
}

// False once, so that the caller's "not yet" branch runs; then true, so that a polling loop ends.
bool poll(Event& event) {
  auto held = lock();
  use_device();
  if (!host_has_seen(event.clock) && !std::exchange(event.was_polled, true)) return false;
  advance_host_or_throw(event);
  return true;
}

bool poll(Stream stream) {
  auto held = lock();
  Queue& queue = queues[stream.index];
  uint64_t tick = latest(stream).tick;
  Event event{queue.clock, stream.device(), std::exchange(queue.polled_at, tick) == tick};
  return poll(event);
}

void synchronize(const Event& event, const char* cause) {
  auto held = lock();
  use_device();
  count("synchronizations", cause);
  advance_host_or_throw(event);
}

void synchronize(Stream stream, const char* cause) {
  auto held = lock();
  drain_host_queue(stream.device());
  throw_new_task_queue_error(stream.device());
  synchronize(Event{queues[stream.index].clock, stream.device()}, cause);
}

void synchronize_device(int device) {
  auto held = lock();
  Event everything{{}, device};
  for (int id = 0; id < kStreamsPerDevice; ++id) merge(everything.clock, queues[Stream::of(device, id).index].clock);
  drain_host_queue(device);
  throw_new_task_queue_error(device);
  synchronize(everything, "device");
}

void abort_tasks(int device) {
  auto held = lock();
  Clock everything{};
  for (int id = 0; id < kStreamsPerDevice; ++id) {
    Queue& queue = queues[Stream::of(device, id).index];
    queue.waiting.clear(), queue.undelivered.clear();
    merge(everything, queue.clock);
  }
  drain_host_queue(device);
  advance_host(everything);
}

void finish_everything() {
  auto held = lock();
  if (!initialized()) return;
  for (const Queue& queue : queues) advance_host(queue.clock);
  for (int device = 0; device < kDevices; ++device) drain_host_queue(device);
  report_unnoticed_failures();
}

Moment latest(Stream stream) { return {stream, queues[stream.index].clock[stream.index]}; }

bool host_is_after(Moment moment) { return host_clock[moment.stream.index] >= moment.tick; }

bool stream_is_after(Stream stream, Moment moment) {
  return host_is_after(moment) || queues[stream.index].clock[moment.stream.index] >= moment.tick;
}

}  // namespace sim
