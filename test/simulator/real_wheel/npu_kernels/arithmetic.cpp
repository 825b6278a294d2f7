// Stands for CANN's kernels. Each aten operator that the real torch_npu would launch one for is computed by
// torch's CPU kernel, on the device's memory, in order with the current stream and with no host wait.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>
#include <torch/library.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>

#include <set>

#include "runtime/hf32.h"
#include "runtime/host_queue.h"
#include "runtime/ledger.h"
#include "runtime/memory.h"

namespace {

constexpr auto kNpu = c10::DeviceType::PrivateUse1;

// Allocation, transfers and streams are what the real wheel is here for, so these and all views stay its own.
const std::set<std::string> kKept{
    "aten::_copy_from", "aten::_copy_from_and_resize", "aten::_local_scalar_dense", "aten::_pin_memory",
    "aten::_to_copy", "aten::_unsafe_view", "aten::as_strided_", "aten::clone", "aten::copy_", "aten::empty",
    "aten::empty_like", "aten::empty_strided", "aten::is_pinned", "aten::is_set_to", "aten::new_empty_strided",
    "aten::record_stream", "aten::resize_", "aten::resize_as_", "aten::set_", "aten::squeeze_",
    "aten::unsqueeze_"};

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

template <class Change>
c10::IValue map_tensors(const c10::IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

std::optional<c10::Device> device_of(const std::string& name, const torch::jit::Stack& arguments) {
  std::optional<c10::Device> common;
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice() && argument.toDevice().type() == kNpu) return argument.toDevice();
    map_tensors(argument, [&](const at::Tensor& tensor) {
      bool is_index = argument.isList() && name.find("index") != std::string::npos;
      if (tensor.is_cpu() && (tensor.dim() == 0 || is_index)) return tensor;
      TORCH_CHECK(!common || *common == tensor.device(), "Expected all tensors to be on the same device, but ", name,
                  " got ", *common, " and ", tensor.device());
      common = tensor.device();
      return tensor;
    });
  }
  return common;
}

// A CPU tensor over the same bytes, once all the work that the current stream has ahead of this is done.
at::Tensor on_host(const at::Tensor& tensor, bool writes, const std::string& name) {
  if (tensor.is_cpu()) return tensor;
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.dtype());
  // Reading the raw stream drains torch_npu's task queue.
  auto stream = sim::stream_from_raw(c10_npu::getCurrentNPUStream().stream());
  TORCH_CHECK(stream, "torch_npu could not drain its task queue");
  size_t extent = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  sim::Span span = sim::span_at(tensor.const_data_ptr(), extent, writes, extent > tensor.nbytes());
  sim::launch_inline(*stream, name, {span});
  return at::from_blob(span.data, tensor.sizes(), tensor.strides(), tensor.dtype());
}

void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // Separate from the CPU's, so that random tensors on the device leave the host's sequence alone.
  static auto& generator = *new at::Generator(at::detail::createCPUGenerator());
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  sim::count("fallbacks", name);
  torch::jit::Stack arguments = torch::jit::pop(*stack, schema.arguments().size()), call;
  c10::OptionalDeviceGuard guard(device_of(name, arguments));

  std::vector<std::pair<at::Tensor, at::Tensor>> unsized;  // `out` arguments, which the kernel will resize
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& parameter = schema.arguments()[i];
    if (arguments[i].isDevice()) call.emplace_back(c10::Device(c10::kCPU));
    else if (parameter.name() == "generator") call.emplace_back(generator);
    else call.push_back(map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      at::Tensor alias = on_host(tensor, is_written(parameter), name);
      if (is_written(parameter) && tensor.numel() == 0) unsized.emplace_back(tensor, alias);
      if (alias.scalar_type() == at::kFloat && sim::is_rounded_to_hf32(name, parameter.name())) {
        alias = alias.clone(at::MemoryFormat::Contiguous);
        sim::round_to_hf32({alias.data_ptr<float>(), size_t(alias.numel())});
      }
      return alias;
    }));
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &call);

  for (auto& [out, result] : unsized) on_host(out.resize_(result.sizes()), true, name).copy_(result);
  for (size_t i = 0; i < call.size(); ++i) {
    const c10::Argument& returned = schema.returns()[i];
    if (is_written(returned)) {
      auto same = [&](const c10::Argument& p) { return is_written(p) && *p.alias_info() == *returned.alias_info(); };
      stack->push_back(arguments[std::ranges::find_if(schema.arguments(), same) - schema.arguments().begin()]);
    } else {
      stack->push_back(map_tensors(call[i], [&](const at::Tensor& result) {
        at::Tensor out = at::empty(result.sizes(), result.options().device(kNpu));
        on_host(out, true, name).copy_(result);
        return out;
      }));
    }
  }
}

bool is_arithmetic(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  if (!schema.name().starts_with("aten::") || kKept.contains(schema.name())) return false;
  for (const c10::Argument& returned : schema.returns())
    if (returned.alias_info() && !is_written(returned)) return false;
  // torch's generic convolution would go on to an operator that the CPU does not have.
  return op.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1) || schema.name() == "aten::convolution" ||
         schema.name() == "aten::convolution_backward";
}

struct Quiet final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// For good, because torch_npu's kernels may be gone by the time of static destructors.
void replace_aten_kernels() {
  Quiet quiet;  // torch warns that a kernel is replaced
  c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames())
    if (auto op = dispatcher.findSchema(name); op && is_arithmetic(*op))
      library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<compute>());
}

template <class Function>
Function* from_python(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// The detection operators are written in Python, for the stand-in torch_npu and the real one alike.
bool replace_detection_kernels() {
  int state = from_python<int()>("PyGILState_Ensure")();
  bool is_imported = from_python<void*(const char*)>("PyImport_ImportModule")("npu_simulator._real_wheel");
  if (!is_imported) from_python<void()>("PyErr_Print")();
  from_python<void(int)>("PyGILState_Release")(state);
  return is_imported;
}

}  // namespace

extern "C" bool install_kernels() {
  replace_aten_kernels();
  return replace_detection_kernels();
}
