// Starting the runtime, and its devices and contexts.
#include <dlfcn.h>

#include <cstdio>
#include <utility>

#include "acl.h"

using namespace acl;

namespace {

// Each device has one context.
char contexts[sim::kDevices];

// The default of `jit_compile` on an A2 or A3, which is the only option that torch_npu reads.
constexpr char kJitCompile[] = "disable";

void enter(int device) {
  sim::check_device(device);
  sim::use_device();
  sim::set_device(device);
}

}  // namespace

extern "C" {

// torch_npu calls this before its first operator, and after it has registered the kernels that ours replace.
int32_t aclInit(const char*) {
  void* kernels = dlopen("libnpu_kernels.so", RTLD_NOW);
  // It takes Python's lock, so it runs outside ours.
  bool is_installed = kernels && reinterpret_cast<bool (*)()>(dlsym(kernels, "install_kernels"))();
  return call(__func__, [&] { require(is_installed, kernels ? "the kernels did not install" : dlerror()); });
}

size_t aclGetCompileoptSize(int) { return sizeof kJitCompile; }

int32_t aclGetCompileopt(int, char* value, size_t size) {
  return call(__func__, [&] { std::snprintf(value, size, "%s", kJitCompile); });
}

const char* aclrtGetSocName() {
  note_call(__func__);
  return sim::chip_name();
}

// Reading the text clears it, and no text is a null pointer.
const char* aclGetRecentErrMsg() {
  thread_local std::string handed_out;
  handed_out = std::exchange(sim::recent_error(), "");
  return handed_out.empty() ? nullptr : handed_out.c_str();
}

int32_t aclrtGetDeviceCount(uint32_t* count) {
  return call(__func__, [&] { *count = sim::device_count(); });
}

int32_t aclrtSetDevice(int32_t device) {
  return call(__func__, [&] { enter(device); });
}

// torch_npu asks this to find out whether there is a device, so having none leaves no error text.
int32_t aclrtGetDevice(int32_t* device) {
  note_call(__func__);
  if (!sim::thread_is_bound()) return kNoContext;
  *device = sim::current_device();
  return cann::kSuccess;
}

int32_t aclrtGetCurrentContext(char** context) {
  return call_in_context(__func__, [&] { *context = contexts + sim::current_device(); });
}

int32_t aclrtSetCurrentContext(char* context) {
  return call(__func__, [&] { enter(context - contexts); });
}

int32_t aclrtSynchronizeDevice() {
  return call_in_context(__func__, [] { sim::synchronize_device(sim::current_device()); });
}

int32_t aclrtSynchronizeDeviceWithTimeout(int32_t) { return aclrtSynchronizeDevice(); }

int32_t aclrtDeviceCanAccessPeer(int32_t* can_access, int32_t, int32_t) {
  return call(__func__, [&] { *can_access = 1; });
}
}
