// The hi_mpi entry points: the table of channels, and the order in which calls are allowed.
#include <functional>
#include <thread>

#include "channel.h"
#include "runtime/ledger.h"

namespace vdec {
namespace {

constexpr int kIds = 256, kChannelsPerDevice = 32;
constexpr uint32_t kLargest = 4096;

// Threads may use different channels at once. Each channel serves one call at a time.
struct Slot {
  Channel channel;
  std::mutex mutex{};
};

using Table = std::map<int32_t, std::shared_ptr<Slot>>;
auto& tables = sim::immortal<std::array<Table, sim::kDevices>>();
bool is_initialised = false;

int32_t entry_point(const char* name, const std::function<void()>& body, bool needs_init = true) {
  try {
    if (sim::in_bad_fork()) sim::violation("forked: the video decoder was called in a forked process");
    require(!sim::in_bad_fork() && sim::thread_is_bound(), kNotPermitted, "this thread has not set its device");
    bool has_decoder = sim::is_on("dvpp") && !std::string(sim::chip_name()).starts_with("Ascend950");
    require(has_decoder, kNotPermitted, "this NPU has no video decoder");
    require(is_initialised || !needs_init, kNotInitialised, "hi_mpi_sys_init has not been called");
    if (auto failure = sim::injected_failure(name, sim::kPlanning))
      throw Refusal{uint32_t(failure->status), failure->message};
    body();
    return 0;
  } catch (const Refusal& refusal) {
    if (refusal.status != kBufferEmpty) {
      sim::count("rejections", name);
      sim::recent_error() = sim::text(name, ": ", refusal.reason);
    }
    return int32_t(refusal.status);
  }
}

Table& table_for(int32_t id) {
  require(0 <= id && id < kIds, kBadChannelId, "the channel id is out of range");
  return tables[sim::current_device()];
}

int32_t on_channel(const char* name, int32_t id, const std::function<void(Channel&)>& body) {
  return entry_point(name, [&] {
    std::shared_ptr<Slot> slot;
    {
      auto held = sim::lock();
      Table& table = table_for(id);
      require(table.contains(id), kNoSuchChannel, "there is no such channel");
      slot = table[id];
    }
    std::lock_guard serving(slot->mutex);
    body(slot->channel);
  });
}

int32_t waiting(int32_t status, int32_t milliseconds) {
  if (milliseconds < 0) sim::violation("endless wait: the video decoder was called without a time limit");
  if (milliseconds > 0 && status) std::this_thread::sleep_for(std::chrono::microseconds(100));
  return status;
}

uint32_t tmv_size(uint32_t width, uint32_t height) { return width * height / 4; }

}  // namespace

extern "C" {

int32_t hi_mpi_sys_init() {
  auto initialise = [] {
    auto held = sim::lock();
    require(!is_initialised, kNotPermitted, "already initialised");
    is_initialised = true;
  };
  return entry_point("VdecInit", initialise, false);
}

int32_t hi_mpi_sys_exit() {
  return entry_point("VdecExit", [] {
    auto held = sim::lock();
    for (Table& table : tables) require(table.empty(), kNotPermitted, "a channel is still open");
    is_initialised = false;
  });
}

uint32_t hi_vdec_get_pic_buf_size(uint32_t, const hi_pic_buf_attr* picture) {
  return picture->width * picture->height * 3 / 2 * (1 + picture->bit_width);
}

uint32_t hi_vdec_get_tmv_buf_size(uint32_t, uint32_t width, uint32_t height) { return tmv_size(width, height); }

int32_t hi_mpi_vdec_create_chn(int32_t id, const hi_vdec_chn_attr* given) {
  return entry_point("VdecCreate", [&] {
    auto held = sim::lock();
    Table& table = table_for(id);
    require(given, kNullPointer, "the attributes are null");
    uint32_t width = given->pic_width, height = given->pic_height, area = width * height;
    require(given->type == kH264 || given->type == kH265, kUnsupported, "the codec is unknown");
    require(given->mode == kFrameMode, kUnsupported, "only frame mode exists");
    require(std::min(width, height) >= 128 && std::max(width, height) <= kLargest, kIllegalParameter,
            "the size is out of range");
    require(given->stream_buf_size >= area * 3 / 4, kIllegalParameter, "stream_buf_size is too small");
    require(!given->frame_buf_size || given->frame_buf_size >= area * 3 / 2, kIllegalParameter,
            "frame_buf_size is too small");
    require(given->ref_frame_num <= 16 && given->frame_buf_cnt > given->ref_frame_num, kIllegalParameter,
            "the frame counts are out of range");
    require(given->temporal_mvp_en == 1 && given->tmv_buf_size >= tmv_size(width, height), kIllegalParameter,
            "B-frames need temporal_mvp_en and its buffer");
    require(!table.contains(id), kExists, "the channel exists");
    require(table.size() < kChannelsPerDevice, kNoMemory, "every channel is taken");
    table[id].reset(new Slot{{*given, new_ticket()}});
    sim::count("launches", "VdecCreate");
  });
}

int32_t hi_mpi_vdec_destroy_chn(int32_t id) {
  return on_channel("VdecDestroy", id, [&](Channel& channel) {
    require(!channel.is_started, kNotPermitted, "the channel has not been stopped");
    channel.abandon();
    auto held = sim::lock();
    table_for(id).erase(id);
  });
}

int32_t hi_mpi_sys_set_chn_csc_matrix(uint32_t module, int32_t id, uint32_t matrix, void* coefficients) {
  return on_channel("VdecMatrix", id, [&](Channel& channel) {
    require(module == kModule && matrix <= 5 && !coefficients, kIllegalParameter, "no such module or matrix");
    channel.matrix = matrix;
  });
}

int32_t hi_mpi_vdec_start_recv_stream(int32_t id) {
  return on_channel("VdecStart", id, [](Channel& channel) { channel.is_started = true; });
}

int32_t hi_mpi_vdec_stop_recv_stream(int32_t id) {
  return on_channel("VdecStop", id, [](Channel& channel) { channel.is_started = false; });
}

int32_t hi_mpi_vdec_reset_chn(int32_t id) {
  return on_channel("VdecReset", id, [](Channel& channel) {
    require(!channel.is_started, kNotPermitted, "the channel has not been stopped");
    channel.abandon();
  });
}

int32_t hi_mpi_vdec_send_stream(int32_t id, const hi_vdec_stream* stream, hi_vdec_pic_info* picture, int32_t ms) {
  auto send = [&](Channel& channel) {
    require(stream && picture, kNullPointer, "a struct is null");
    auto held = sim::lock();
    channel.send(*stream, *picture);
  };
  return waiting(on_channel("VdecSend", id, send), ms);
}

int32_t hi_mpi_vdec_get_frame(int32_t id, hi_video_frame_info* frame, void*, hi_vdec_stream* stream, int32_t ms) {
  auto fetch = [&](Channel& channel) {
    require(frame && stream, kNullPointer, "a struct is null");
    channel.work();
    auto held = sim::lock();
    channel.fetch(*frame, *stream);
  };
  return waiting(on_channel("VdecGet", id, fetch), ms);
}

int32_t hi_mpi_vdec_release_frame(int32_t id, const hi_video_frame_info* frame) {
  return on_channel("VdecRelease", id, [&](Channel& channel) {
    require(frame, kNullPointer, "the frame is null");
    require(channel.lent.erase(frame->user_data[0]), kIllegalParameter, "the frame is not on loan");
  });
}

int32_t hi_mpi_vdec_query_status(int32_t id, hi_vdec_chn_status* status) {
  return on_channel("VdecStatus", id, [&](Channel& channel) {
    require(status, kNullPointer, "the status is null");
    *status = channel.status();
  });
}

int sim_vdec_open_channels() {
  auto held = sim::lock();
  int count = 0;
  for (Table& table : tables) count += table.size();
  return count;
}
}

}  // namespace vdec
