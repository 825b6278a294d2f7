#include "cann/descriptors.h"

#include <algorithm>
#include <map>

#include "runtime/ledger.h"

namespace cann {
namespace {

constexpr uint64_t kMaxDimensions = 8;

auto& live = sim::immortal<std::map<const void*, std::shared_ptr<Descriptor>>>();

template <class Handle, class Make>
Handle* create(const char* name, Make make) {
  void* handle = nullptr;
  entry_point(name, [&] {
    std::shared_ptr<Descriptor> descriptor = make();
    live[handle = new_handle()] = descriptor;
    sim::count("leaked", "descriptors");
  });
  return static_cast<Handle*>(handle);
}

template <class Handle, class T>
Handle* create_array(const char* name, const T* values, uint64_t size) {
  return create<Handle>(name, [&] {
    require(values || size == 0, "value is null");
    auto array = std::make_shared<Array<T>>();
    array->values.assign(values, values + size);
    return array;
  });
}

template <class Kind>
int32_t destroy(const char* name, const void* handle) {
  if (!handle) return kSuccess;
  int32_t status = entry_point(name, [&] {
    resolve<Kind>(handle, "the argument")->destroyed = true;
    live.erase(handle);
    sim::count("leaked", "descriptors", -1);
  });
  // Callers rarely look at this status, and the real library would corrupt its heap.
  if (status != kSuccess) sim::violation("bad handle: " + sim::recent_error());
  return status;
}

}  // namespace

void* new_handle() {
  static uint64_t last = 0x5800'0000'0000;
  return reinterpret_cast<void*>(last += 16);
}

std::shared_ptr<Descriptor> find_descriptor(const void* handle) {
  auto found = live.find(handle);
  return found == live.end() ? nullptr : found->second;
}

size_t element_size(aclDataType dtype) {
  switch (dtype) {
    case ACL_INT8: case ACL_UINT8: case ACL_BOOL: return 1;
    case ACL_INT16: case ACL_FLOAT16: case ACL_BF16: return 2;
    case ACL_FLOAT: case ACL_INT32: return 4;
    case ACL_INT64: case ACL_DOUBLE: return 8;
  }
  throw Refusal{kInvalidArgument, sim::text("unknown data type ", int(dtype))};
}

extern "C" {

aclTensor* aclCreateTensor(const int64_t* viewDims, uint64_t viewDimsNum, aclDataType dataType,
                           const int64_t* stride, int64_t offset, aclFormat format, const int64_t* storageDims,
                           uint64_t storageDimsNum, void* tensorData) {
  return create<aclTensor>(__func__, [&] {
    require(viewDimsNum <= kMaxDimensions && storageDimsNum <= kMaxDimensions, "too many dimensions");
    require((viewDims && stride) || viewDimsNum == 0, "viewDims or stride is null");
    require(storageDims || storageDimsNum == 0, "storageDims is null");
    auto tensor = std::make_shared<Tensor>();
    tensor->shape.assign(viewDims, viewDims + viewDimsNum);
    tensor->strides.assign(stride, stride + viewDimsNum);
    tensor->dtype = dataType;
    tensor->format = format;
    tensor->base = static_cast<char*>(tensorData);
    tensor->offset = offset;
    tensor->storage_elements = 1;
    for (uint64_t i = 0; i < storageDimsNum; ++i) tensor->storage_elements *= storageDims[i];
    return tensor;
  });
}

aclIntArray* aclCreateIntArray(const int64_t* value, uint64_t size) {
  return create_array<aclIntArray>(__func__, value, size);
}

aclFloatArray* aclCreateFloatArray(const float* value, uint64_t size) {
  return create_array<aclFloatArray>(__func__, value, size);
}

int32_t aclDestroyTensor(const aclTensor* tensor) { return destroy<Tensor>(__func__, tensor); }
int32_t aclDestroyIntArray(const aclIntArray* array) { return destroy<Array<int64_t>>(__func__, array); }
int32_t aclDestroyFloatArray(const aclFloatArray* array) { return destroy<Array<float>>(__func__, array); }

int32_t aclGetViewShape(const aclTensor* tensor, int64_t** viewDims, uint64_t* viewDimsNum) {
  return entry_point(__func__, [&] {
    if (!viewDims || !viewDimsNum) throw Refusal{kNullArgument, "viewDims or viewDimsNum is null"};
    const auto& shape = resolve<Tensor>(tensor, "tensor")->shape;
    *viewDims = new int64_t[shape.size()];
    *viewDimsNum = shape.size();
    std::ranges::copy(shape, *viewDims);
  });
}
}

}  // namespace cann
