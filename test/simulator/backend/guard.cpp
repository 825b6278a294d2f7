// Devices, streams and events, as torch.Stream, torch.Event and autograd reach them.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "backend/backend.h"

namespace backend {
namespace {

struct TimedEvent {
  sim::Event event;
  std::chrono::steady_clock::time_point recorded_at;
};

TimedEvent& timed(void* event) { return *static_cast<TimedEvent*>(event); }

c10::Stream to_torch(sim::Stream stream) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(kNpu, stream.device()), stream.torch_id());
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kNpu; }
  c10::DeviceIndex deviceCount() const noexcept override { return sim::kDevices; }
  c10::Device getDevice() const override { return c10::Device(kNpu, sim::current_device()); }
  void setDevice(c10::Device device) const override { sim::set_device(index_or_current(device.index())); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }

  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const noexcept override {
    return to_torch(sim::current_stream(index_or_current(device.index())));
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return to_torch(sim::Stream::of(index_or_current(device.index()), 0));
  }

  c10::Stream getNewStream(c10::Device device, int) const override {
    return to_torch(sim::new_stream(index_or_current(device.index())));
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }

  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    c10::Stream previous = getStream(stream.device());
    sim::set_current_stream(from_torch(stream));
    return previous;
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex device, c10::EventFlag) const override {
    TORCH_CHECK(device < 0 || device == stream.device_index(), "the event belongs to another device than the stream");
    TimedEvent recorded{sim::record_event(from_torch(stream)), std::chrono::steady_clock::now()};
    auto held = sim::lock();
    if (!*event) *event = new TimedEvent;
    timed(*event) = recorded;
  }

  void block(void* event, const c10::Stream& stream) const override {
    if (event) sim::wait_event(from_torch(stream), timed(event).event);
  }

  void synchronizeEvent(void* event) const override {
    if (event) sim::synchronize(timed(event).event, "event");
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(timed(end).recorded_at - timed(start).recorded_at).count();
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    sim::record_stream(data.get(), from_torch(stream));
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<TimedEvent*>(event); }
  bool queryEvent(void* event) const override { return !event || sim::poll(timed(event).event); }
  bool queryStream(const c10::Stream& stream) const override { return sim::poll(from_torch(stream)); }
  void synchronizeStream(const c10::Stream& stream) const override { sim::synchronize(from_torch(stream), "stream"); }
  void synchronizeDevice(c10::DeviceIndex device) const override { sim::synchronize_device(index_or_current(device)); }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace
}  // namespace backend
