#include "runtime/failures.h"

#include <array>
#include <utility>

#include "runtime/ledger.h"
#include "runtime/process.h"
#include "runtime/streams.h"

namespace sim {
namespace {

struct Health {
  std::string fault, queue_error;
  bool queue_error_was_raised = false, was_noticed = false, was_forced = false;
};

auto& devices = immortal<std::array<Health, kDevices>>();

}  // namespace

void stop_device(int device, const std::string& message) {
  auto held = lock();
  if (!is_stopped(device)) devices[device].fault = "NPU device fault: " + message;
}

bool is_stopped(int device) {
  auto held = lock();
  return !devices[device].fault.empty();
}

void throw_if_stopped(int device) {
  auto held = lock();
  if (!is_stopped(device)) return;
  devices[device].was_noticed = true;
  throw std::runtime_error(devices[device].fault);
}

void fail_task_queue(int device, const std::string& message) {
  auto held = lock();
  if (devices[device].queue_error.empty()) devices[device].queue_error = "NPU task queue error: " + message;
}

bool task_queue_drops(int device) {
  auto held = lock();
  if (is_stopped(device)) fail_task_queue(device, devices[device].fault);
  return !devices[device].queue_error.empty();
}

void throw_new_task_queue_error(int device) {
  auto held = lock();
  throw_if_forced_to_stop(device);
  Health& health = devices[device];
  if (health.queue_error.empty() || std::exchange(health.queue_error_was_raised, true)) return;
  health.was_noticed = true;
  throw std::runtime_error(health.queue_error);
}

void force_stop(int device) {
  auto held = lock();
  abort_tasks(device);
  devices[device] = {.fault = "FORCE STOP.", .was_noticed = true, .was_forced = true};
}

void throw_if_forced_to_stop(int device) {
  auto held = lock();
  if (devices[device].was_forced) throw_if_stopped(device);
}

void restart_device(int device) {
  auto held = lock();
  if (is_stopped(device)) abort_tasks(device);
  devices[device] = {};
}

void report_unnoticed_failures() {
  auto held = lock();
  for (Health& health : devices) {
    const std::string& message = health.fault.empty() ? health.queue_error : health.fault;
    if (!message.empty() && !std::exchange(health.was_noticed, true)) violation("unnoticed fault: " + message);
  }
}

void forget_failures() {
  auto held = lock();
  devices = {};
}

}  // namespace sim
