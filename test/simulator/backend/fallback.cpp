// Every other operator: checked and counted here, computed by torch's CPU kernels.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <set>

#include "backend/backend.h"
#include "runtime/failures.h"
#include "runtime/hf32.h"
#include "runtime/host_queue.h"
#include "runtime/ledger.h"

namespace backend {
namespace {

using Names = std::set<std::string>;

const Names kTakeHostIndices{"aten::index", "aten::index_put_", "aten::_index_put_impl_"};
// The host needs their values to shape or return the result.
const Names kWaitForResult{"aten::nonzero",  "aten::masked_select", "aten::equal",
                           "aten::bincount", "aten::_unique",       "aten::_unique2",
                           "aten::unique_dim", "aten::unique_consecutive", "aten::repeat_interleave"};

// Separate from the CPU's, so that random tensors on the device leave the host's sequence alone.
at::Generator& device_generator() {
  static auto& generator = *new at::Generator(at::detail::createCPUGenerator());
  return generator;
}

std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value))
    if (item.isTensor() && item.toTensor().defined()) tensors.push_back(item.toTensor());
  return tensors;
}

c10::Device common_device(const std::string& name, c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::Device> common;
  for (const c10::IValue& argument : arguments)
    for (const at::Tensor& tensor : tensors_in(argument)) {
      bool is_index = argument.isList() && kTakeHostIndices.contains(name);
      if (tensor.is_cpu() && (tensor.dim() == 0 || is_index)) continue;
      TORCH_CHECK(!common || *common == tensor.device(), "Expected all tensors to be on the same device, but ",
                  name, " got ", *common, " and ", tensor.device());
      common = tensor.device();
    }
  TORCH_CHECK(!common || common->type() == kNpu, name, " got indices on the NPU for a tensor on ", *common);
  return common.value_or(c10::Device(kNpu, sim::current_device()));
}

bool waits_for_result(const std::string& name, c10::ArrayRef<c10::IValue> arguments) {
  if (name != "aten::index") return kWaitForResult.contains(name) || !name.starts_with("aten::");
  for (const at::Tensor& index : tensors_in(arguments[1]))
    if (index.scalar_type() == at::kBool && !index.is_cpu()) return true;
  return false;
}

bool runs_on_ai_cpu(const std::string& name, c10::ArrayRef<c10::IValue> arguments) {
  static const std::set kFlippedOnAiCore{at::kFloat, at::kHalf, at::kShort, at::kInt, at::kLong};
  return name == "aten::flip" && !kFlippedOnAiCore.contains(arguments[0].toTensor().scalar_type());
}

// These update their running statistics although their schema calls them read-only.
void run_batch_norm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::vector<std::pair<at::Tensor, at::Tensor>> statistics;
  size_t first = stack->size() - op.schema().arguments().size();
  for (const char* name : {"running_mean", "running_var"}) {
    c10::IValue& argument = (*stack)[first + *op.schema().argumentIndexWithName(name)];
    for (const at::Tensor& on_device : tensors_in(argument)) {
      statistics.emplace_back(on_device, on_device.cpu());
      argument = statistics.back().second;
    }
  }
  at::native::cpu_fallback(op, stack);
  for (auto& [on_device, updated] : statistics) on_device.tensor_data().copy_(updated);
}

at::Tensor in_hf32(const at::Tensor& factor) {
  if (factor.scalar_type() != at::kFloat) return factor;
  at::Tensor rounded = factor.cpu().contiguous();
  sim::round_to_hf32({rounded.data_ptr<float>(), size_t(rounded.numel())});
  return rounded.to(factor.device());
}

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  sim::use_device();
  const std::string& name = op.schema().name();
  bool denied = sim::is_on("deny " + name) || sim::is_on("deny " + name.substr(0, name.find(':')));
  TORCH_CHECK(!denied, name, " has no NPU kernel, and the CPU fallback is denied");
  sim::count("fallbacks", name);

  const auto& parameters = op.schema().arguments();
  auto arguments = torch::jit::last(*stack, parameters.size());
  c10::Device device = common_device(name, arguments);
  bool waits = waits_for_result(name, arguments);
  if (runs_on_ai_cpu(name, arguments)) sim::count("ai_cpu", name);
  sim::note_torch_operation(device.index(), name);
  for (size_t i = 0; i < parameters.size(); ++i)
    if (parameters[i].name() == "generator" && arguments[i].isNone())
      torch::jit::peek(*stack, i, parameters.size()) = device_generator();

  c10::DeviceGuard guard(device);
  auto restore = c10::make_scope_exit([outer = std::exchange(running_fallback, &name)] { running_fallback = outer; });
  for (size_t i = 0; i < parameters.size(); ++i)
    if (sim::is_rounded_to_hf32(name, parameters[i].name()))
      torch::jit::peek(*stack, i, parameters.size()) = in_hf32(arguments[i].toTensor());
    // Indices that dropped work should have written are arbitrary, and the CPU's kernel would trip over them.
    else if (parameters[i].name() == "index" && arguments[i].isTensor() && sim::task_queue_drops(device.index()))
      torch::jit::peek(*stack, i, parameters.size()) = arguments[i].toTensor().cpu().zero_();
  if (name == "aten::native_batch_norm") run_batch_norm(op, stack);
  else at::native::cpu_fallback(op, stack);
  if (waits) sim::synchronize(sim::current_stream(device.index()), "result");
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<fall_back>()); }
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

// Older releases leave this one to the device's package.
TORCH_LIBRARY_IMPL(_, AutogradPrivateUse1, m) {
  if (!c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(c10::DispatchKey::AutogradPrivateUse1))
    m.fallback(torch::CppFunction::makeFallthrough());
}

// torch's generic convolution raises on an unknown device instead of reaching the fallback.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  for (const char* name : {"convolution", "_convolution", "convolution_backward"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<fall_back>());
}

TORCH_LIBRARY(npu_simulator, m) {
  m.def("generator() -> Generator?", [] { return std::optional(device_generator()); });
}

}  // namespace
}  // namespace backend
