// What torch asks of an accelerator outside any operator.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>

#include "backend/backend.h"

namespace backend {
namespace {

struct Hooks final : at::PrivateUse1HooksInterface {
  // Not marked as overriding, because torch 2.6 has neither.
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return sim::initialized(); }
  c10::DeviceIndex deviceCount() const override { return sim::kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return sim::current_device(); }
  void setCurrentDevice(c10::DeviceIndex device) const override { sim::set_device(device); }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override { return exchangeDevice(device); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }

  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    int previous = sim::current_device();
    sim::set_device(index_or_current(device));
    return previous;
  }

  bool isPinnedPtr(const void* data) const override {
    auto block = sim::find_block(data);
    return block && block->device == sim::kPinned;
  }

  at::Device getDeviceFromPtr(void* data) const override {
    auto block = sim::find_block(data);
    TORCH_CHECK(block && block->device != sim::kPinned, "the address is not in device memory");
    return at::Device(kNpu, block->device);
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    TORCH_CHECK(storage.resizable(), "the storage is not resizable");
    c10::DeviceGuard guard(storage.device());
    c10::DataPtr resized = device_allocator()->allocate(size);
    device_allocator()->copy_data(resized.get(), storage.data(), std::min(size, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(resized));
    storage.set_nbytes(size);
  }
};

const bool registered = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

}  // namespace
}  // namespace backend
