// CANN's descriptor types, and how a call is refused.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/process.h"

struct aclTensor;
struct aclIntArray;
struct aclFloatArray;
struct aclOpExecutor;
using aclrtStream = void*;

enum aclDataType { ACL_FLOAT = 0, ACL_FLOAT16 = 1, ACL_INT8 = 2, ACL_INT32 = 3, ACL_UINT8 = 4,
                   ACL_INT16 = 6, ACL_INT64 = 9, ACL_DOUBLE = 11, ACL_BOOL = 12, ACL_BF16 = 27 };
enum aclFormat { ACL_FORMAT_NCHW = 0, ACL_FORMAT_NHWC = 1, ACL_FORMAT_ND = 2 };

namespace cann {

enum Status : int32_t {
  kSuccess = 0,
  kNullArgument = 106001,
  kInvalidArgument = 106002,
  kNotInitialised = 106101,
  kAlreadyInitialised = 106102,
  kUnsupported = 206001,
  kRuntimeFailure = 306001,
};

struct Refusal {
  int32_t status;
  std::string reason;
};

template <class... Parts>
void require(bool holds, const Parts&... reason) {
  if (!holds) throw Refusal{kInvalidArgument, sim::text(reason...)};
}

// Runs the body of a C entry point under the lock, turning what it throws into a status and an error text.
template <class Body>
int32_t entry_point(const std::string& name, Body body) {
  auto held = sim::lock();
  try {
    body();
    return kSuccess;
  } catch (const Refusal& refusal) {
    sim::recent_error() = name + ": " + refusal.reason;
    return refusal.status;
  } catch (const std::exception& error) {
    sim::recent_error() = name + ": " + error.what();
    return kRuntimeFailure;
  }
}

struct Descriptor {
  bool destroyed = false;
  virtual ~Descriptor() = default;
};

struct Tensor : Descriptor {
  std::vector<int64_t> shape, strides;
  aclDataType dtype;
  aclFormat format;
  char* base;
  int64_t offset, storage_elements;
  bool has_served_encoder = false;
};

template <class T>
struct Array : Descriptor {
  std::vector<T> values;
};

// Handles are never reused and lie above 32 bits, so a stale or truncated one is always noticed.
void* new_handle();
std::shared_ptr<Descriptor> find_descriptor(const void* handle);
size_t element_size(aclDataType dtype);

template <class Kind>
std::shared_ptr<Kind> resolve(const void* handle, const char* parameter) {
  if (!handle) throw Refusal{kNullArgument, sim::text(parameter, " is null")};
  auto descriptor = std::dynamic_pointer_cast<Kind>(find_descriptor(handle));
  require(descriptor != nullptr, parameter, " is not a live descriptor of the right kind");
  return descriptor;
}

}  // namespace cann
