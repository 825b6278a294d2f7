// The C functions that the Python side calls.
#include "runtime/failures.h"
#include "runtime/host_queue.h"
#include "runtime/ledger.h"
#include "runtime/memory.h"

namespace {

const char* keep(std::string value) {
  thread_local std::string kept;
  kept = std::move(value);
  return kept.c_str();
}

// Exceptions cannot cross into ctypes: the result is null, or the error's text.
const char* attempt(const sim::Work& work) {
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return keep(error.what());
  }
}

}  // namespace

extern "C" {

int sim_device_count() { return sim::device_count(); }
const char* sim_visible_devices() { return sim::visible_devices(); }
bool sim_initialized() { return sim::initialized(); }
bool sim_in_bad_fork() { return sim::in_bad_fork(); }
const char* sim_chip_name() { return sim::chip_name(); }
int sim_current_device() { return sim::current_device(); }
int sim_current_stream(int device) { return sim::current_stream(device).torch_id(); }
const char* sim_use_device() { return attempt(sim::use_device); }

const char* sim_set_device(int device) {
  return attempt([&] { sim::set_device(device); });
}

const char* sim_set_stream(int device, int id) {
  return attempt([&] { sim::set_current_stream(sim::Stream::of(device, id)); });
}

const char* sim_read_raw_stream(int device, int id, uint64_t* raw) {
  return attempt([&] { *raw = sim::read_raw_stream(sim::Stream::of(device, id)); });
}

// -1 unless the handle is that of a stream of this device.
int sim_external_stream(int device, const void* raw) {
  auto stream = sim::stream_from_raw(raw);
  return stream && stream->device() == device ? sim::Stream{stream->index, true}.torch_id() : -1;
}

const char* sim_synchronize_device(int device) {
  return attempt([&] { sim::synchronize_device(device); });
}

int sim_format(const void* address) {
  auto block = sim::find_block(address);
  return block ? block->format : sim::kBaseFormat;
}

void sim_set_format(const void* address, int format) {
  if (auto block = sim::find_block(address)) block->format = format;
}

int64_t sim_live_bytes(int device) { return sim::usage(device).live; }
int64_t sim_peak_bytes(int device) { return sim::usage(device).peak; }
void sim_reset_peak(int device) { sim::reset_peak(device); }

const char* sim_counts() {
  auto held = sim::lock();
  sim::Usage devices = sim::usage(sim::kAllDevices);
  return keep(sim::text(sim::list_counts(), "memory live ", devices.live, "\nmemory peak ", devices.peak,
                        "\nmemory pinned ", sim::usage(sim::kPinned).live));
}

void sim_reset() {
  sim::reset_counts();
  for (int device = 0; device <= sim::kAllDevices; ++device) sim::reset_peak(device);
}

void sim_count(const char* group, const char* key) { sim::count(group, key); }
void sim_note_torch_operation(int device, const char* name) { sim::note_torch_operation(device, name); }
void sim_finish() { sim::finish_everything(); }
void sim_force_stop(int device) { sim::force_stop(device); }
void sim_restart_device(int device) { sim::restart_device(device); }
void sim_mark_all_unsafe(int device) { sim::mark_all_unsafe(device); }
void sim_forget_failures() { sim::forget_failures(); }
const char* sim_take_violations() { return keep(sim::take_violations()); }
bool sim_is_on(const char* name) { return sim::is_on(name); }
void sim_set_switch(const char* name, bool on) { sim::set_switch(name, on); }

int sim_inject(const char* op, int phase, int nth, int32_t status, const char* message) {
  return sim::inject(op, sim::Phase(phase), nth, {status, message});
}

void sim_cancel_injection(int ticket) { sim::cancel_injection(ticket); }
}
