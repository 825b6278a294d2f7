// The checks that every operator's arguments go through.
#include "cann/operator.h"

namespace cann {
namespace {

constexpr uintptr_t kAlignment = 32;

std::shared_ptr<Tensor> take_tensor(Call& call, const aclTensor* handle, const char* parameter, bool writes) {
  auto tensor = resolve<Tensor>(handle, parameter);
  int64_t elements = 1;
  for (size_t i = tensor->shape.size(); i-- > 0;) {
    require(tensor->shape[i] > 0, parameter, " is empty");
    require(tensor->strides[i] == elements, parameter, " does not have dense strides");
    require(!__builtin_mul_overflow(elements, tensor->shape[i], &elements), parameter, " is too large");
  }
  require(tensor->offset >= 0 && elements <= tensor->storage_elements - tensor->offset, parameter,
          " overruns its storageDims");
  size_t bytes = elements * element_size(tensor->dtype);
  call.spans.push_back(device_span(first_byte(*tensor), bytes, writes, parameter));
  call.descriptors.push_back(tensor);
  return tensor;
}

template <class T>
std::vector<T> take_array(Call& call, const void* handle, const char* parameter) {
  auto array = resolve<Array<T>>(handle, parameter);
  call.descriptors.push_back(array);
  return array->values;
}

template <class T>
std::vector<T> of_length(std::vector<T> values, const char* parameter, size_t length) {
  require(values.size() == length, parameter, " must hold ", length, " values, not ", values.size());
  return values;
}

}  // namespace

sim::Span device_span(void* data, size_t size, bool writes, const char* parameter) {
  auto block = sim::find_block(data);
  char* begin = static_cast<char*>(data);
  require(block && block->device != sim::kPinned, parameter, " is not in live device memory");
  require(block->device == sim::current_device(), parameter, " is on npu:", block->device,
          " but the current device is npu:", sim::current_device());
  require(reinterpret_cast<uintptr_t>(data) % kAlignment == 0, parameter, " is not aligned to 32 bytes");
  require(size <= size_t(block->data + block->size - begin), parameter, " overruns its allocation");
  require(!block->has_private_format(), parameter, " is stored in the private format ", block->format);
  return {block, begin, size, writes};
}

std::shared_ptr<Tensor> Call::input(const aclTensor* handle, const char* parameter) {
  return take_tensor(*this, handle, parameter, false);
}

std::shared_ptr<Tensor> Call::output(const aclTensor* handle, const char* parameter) {
  return take_tensor(*this, handle, parameter, true);
}

std::vector<int64_t> Call::ints(const aclIntArray* handle, const char* parameter) {
  return take_array<int64_t>(*this, handle, parameter);
}

std::vector<float> Call::floats(const aclFloatArray* handle, const char* parameter) {
  return take_array<float>(*this, handle, parameter);
}

std::vector<int64_t> Call::ints(const aclIntArray* handle, const char* parameter, size_t length) {
  return of_length(ints(handle, parameter), parameter, length);
}

std::vector<float> Call::floats(const aclFloatArray* handle, const char* parameter, size_t length) {
  return of_length(floats(handle, parameter), parameter, length);
}

}  // namespace cann
