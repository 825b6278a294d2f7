// The two-phase protocol. Phase 1 checks the arguments and plans the work; phase 2 queues it on a stream.
#pragma once

#include "cann/descriptors.h"
#include "runtime/memory.h"

namespace cann {

using sim::Work;

// An operator reads its arguments through this, which checks them and notes the memory that they name.
struct Call {
  std::vector<std::shared_ptr<Descriptor>> descriptors;
  std::vector<sim::Span> spans;
  uint64_t workspace_size = 0;
  bool allows_in_place = false;
  bool allows_another_thread = false;
  // Runs once the host has waited for the launch.
  Work deliver;

  std::shared_ptr<Tensor> input(const aclTensor* handle, const char* parameter);
  std::shared_ptr<Tensor> output(const aclTensor* handle, const char* parameter);
  std::vector<int64_t> ints(const aclIntArray* handle, const char* parameter);
  std::vector<float> floats(const aclFloatArray* handle, const char* parameter);
  std::vector<int64_t> ints(const aclIntArray* handle, const char* parameter, size_t length);
  std::vector<float> floats(const aclFloatArray* handle, const char* parameter, size_t length);
};

inline char* first_byte(const Tensor& tensor) { return tensor.base + tensor.offset * element_size(tensor.dtype); }

// Refuses a process that was forked off, or a thread that has not set its device.
void require_context();
// The memory at `data`, which must be aligned, in a base format, and on the current device.
sim::Span device_span(void* data, size_t size, bool writes, const char* parameter);

// `name` is what counters and injections call the operator. The planned work may throw, as a device fault.
int32_t plan(const std::string& name, uint64_t* workspace_size, aclOpExecutor** executor,
             const std::function<Work(Call&)>& planner);
int32_t launch(const std::string& name, void* workspace, uint64_t workspace_size, aclOpExecutor* executor,
               aclrtStream stream);

}  // namespace cann

#define CANN_UNPACK(...) __VA_ARGS__

// Exports both phases of `prefix##Name`. The block that follows is its planner: it sees `call` and the
// parameters, and returns the work. `precondition` runs before it.
#define CANN_OPERATOR(prefix, Name, precondition, parameters, arguments)                                    \
  static cann::Work plan##Name(cann::Call& call, CANN_UNPACK parameters);                                   \
  extern "C" int32_t prefix##Name##GetWorkspaceSize(CANN_UNPACK parameters, uint64_t* workspaceSize,        \
                                                    aclOpExecutor** executor) {                             \
    return cann::plan(#Name, workspaceSize, executor, [&](cann::Call& call) {                               \
      precondition(#Name);                                                                                  \
      return plan##Name(call, CANN_UNPACK arguments);                                                       \
    });                                                                                                     \
  }                                                                                                         \
  extern "C" int32_t prefix##Name(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,         \
                                  aclrtStream stream) {                                                     \
    return cann::launch(#Name, workspace, workspaceSize, executor, stream);                                 \
  }                                                                                                         \
  static cann::Work plan##Name(cann::Call& call, CANN_UNPACK parameters)
