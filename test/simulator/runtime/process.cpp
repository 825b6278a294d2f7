#include "runtime/process.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <fstream>

namespace sim {
namespace {

std::recursive_mutex mutex;
std::atomic<bool> is_initialized, is_bad_fork, use_is_logged;
std::atomic<const char*> devices_read;
thread_local int thread_device = 0;
thread_local bool is_bound = false;

void after_fork_in_child() {
  // The child's thread has a new id, so it cannot unlock the mutex that it inherited.
  new (&mutex) std::recursive_mutex;
  if (is_initialized.exchange(false)) is_bad_fork = true;
  use_is_logged = false;
}

const int fork_handlers = pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, after_fork_in_child);

int parent_of(int pid) {
  std::ifstream status(text("/proc/", pid, "/status"));
  for (std::string line; std::getline(status, line);)
    if (line.starts_with("PPid:")) return std::stoi(line.substr(5));
  return 0;
}

// One line per process: its id, then its ancestors'.
void log_use() {
  const char* path = std::getenv("NPU_SIMULATOR_USE_LOG");
  if (!path) return;
  std::string line;
  for (int pid = getpid(); pid > 0; pid = parent_of(pid)) line += text(pid, ' ');
  std::ofstream(path, std::ios::app) << line + '\n';
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(mutex); }

void enter_runtime() {
  if (devices_read) return;
  auto held = lock();
  const char* value = std::getenv("ASCEND_RT_VISIBLE_DEVICES");
  if (!devices_read) devices_read = strdup(value ? value : "");
}

const char* visible_devices() { return devices_read; }

void use_device() {
  enter_runtime();
  if (!use_is_logged.exchange(true)) log_use();
  if (is_bad_fork)
    throw std::runtime_error("Cannot re-initialize NPU in forked subprocess: use the 'spawn' start method");
  is_initialized = true;
  is_bound = true;
}

bool initialized() { return is_initialized; }
bool in_bad_fork() { return is_bad_fork; }
bool thread_is_bound() { return is_bound; }
int current_device() { return thread_device; }

int device_count() {
  enter_runtime();
  return kDevices;
}

void check_device(int device) {
  if (device < 0 || device >= kDevices)
    throw std::runtime_error(text("invalid device npu:", device, ": there are ", kDevices, " devices"));
}

void set_device(int device) {
  check_device(device);
  thread_device = device;
}

const char* chip_name() {
  enter_runtime();
  const char* name = std::getenv("NPU_SIMULATOR_CHIP");
  return name ? name : "Ascend910B4";
}

std::string& recent_error() {
  thread_local std::string message;
  return message;
}

}  // namespace sim
