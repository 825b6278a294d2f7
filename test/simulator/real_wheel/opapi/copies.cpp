// The operators that the real torch_npu's own `copy_`, `to` and `clone` launch, through its task queue.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/from_blob.h>

#include <map>

#include "cann/operator.h"

namespace {

const std::map<aclDataType, at::ScalarType> kDtypes{
    {ACL_FLOAT, at::kFloat}, {ACL_FLOAT16, at::kHalf}, {ACL_BF16, at::kBFloat16}, {ACL_DOUBLE, at::kDouble},
    {ACL_UINT8, at::kByte},  {ACL_INT8, at::kChar},    {ACL_INT16, at::kShort},   {ACL_INT32, at::kInt},
    {ACL_INT64, at::kLong},  {ACL_BOOL, at::kBool}};

// Unlike DVPP's operators, these take any strides and any alignment.
at::Tensor take(cann::Call& call, const aclTensor* handle, const char* parameter, bool writes) {
  auto tensor = cann::resolve<cann::Tensor>(handle, parameter);
  at::Tensor alias = at::from_blob(cann::first_byte(*tensor), tensor->shape, tensor->strides, kDtypes.at(tensor->dtype));
  size_t extent = at::detail::computeStorageNbytes(alias.sizes(), alias.strides(), alias.itemsize());
  sim::Span span = sim::span_at(alias.data_ptr(), extent, writes, extent > alias.nbytes());
  cann::require(span.block || !extent, parameter, " is not in live device memory");
  if (extent) call.spans.push_back(span);
  return alias;
}

cann::Work copy(cann::Call& call, const aclTensor* from, const aclTensor* to) {
  call.allows_in_place = call.allows_another_thread = true;
  return [source = take(call, from, "src", false), target = take(call, to, "out", true)]() mutable {
    at::native::copy_(target, source);
  };
}

void always_ready(const char*) {}

}  // namespace

CANN_OPERATOR(aclnn, InplaceCopy, always_ready, (aclTensor* self, const aclTensor* src), (self, src)) {
  return copy(call, src, self);
}

CANN_OPERATOR(aclnn, Cast, always_ready, (const aclTensor* self, aclDataType dtype, aclTensor* out),
              (self, dtype, out)) {
  cann::require(cann::resolve<cann::Tensor>(out, "out")->dtype == dtype, "out does not have this dtype");
  return copy(call, self, out);
}
