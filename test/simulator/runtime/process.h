// What a process knows of the device: its lock, its initialisation, and whether a fork has cut it off.
#pragma once

#include <mutex>
#include <sstream>
#include <string>

namespace sim {

constexpr int kDevices = 2;

// Guards all state. Never take Python's lock, or drop a torch tensor, while holding it.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock();

// Every call into CANN's runtime begins with this. The first one reads ASCEND_RT_VISIBLE_DEVICES, for good.
void enter_runtime();
// What it read, or null before that.
const char* visible_devices();

// Initialises the device and binds it to this thread. Throws in a child forked after initialisation.
void use_device();
bool initialized();
bool in_bad_fork();
bool thread_is_bound();

int device_count();
int current_device();
void set_device(int device);
void check_device(int device);
const char* chip_name();

// What aclGetRecentErrMsg reports on this thread.
std::string& recent_error();

// State is never destroyed, because tensors outlive static destructors.
template <class T>
T& immortal() {
  return *new T();
}

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream joined;
  (joined << ... << parts);
  return joined.str();
}

}  // namespace sim
