#include "channel.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <string_view>
#include <utility>

#include "runtime/ledger.h"

namespace vdec {
namespace {

constexpr size_t kQueueLength = 6;
constexpr uint32_t kSmallest = 128;

// The decoder is on no stream, so the host must already have waited for all work on these bytes.
sim::Span claim(char* data, size_t size, bool writes, const char* what) {
  auto block = sim::find_block(data);
  require(block && block->device == sim::current_device(), kBadAddress, "an address is not on this device");
  require(size <= size_t(block->data + block->size - data), kBadAddress, "a buffer overruns its allocation");
  require(reinterpret_cast<uintptr_t>(data) % 32 == 0, kBadAddress, "an address is not aligned to 32 bytes");
  for (const sim::Access& access : block->accesses)
    if (access.begin < data + size && data < access.end && !sim::host_is_after(access.moment))
      sim::violation(sim::text("unordered: the video decoder was given ", what, " that ", access.name, " on ",
                               access.moment.stream.name(), " may still be using"));
  return {block, data, size, writes};
}

void check_alive(const Job& job) {
  if (job.packet.block->freed || (job.output.block && job.output.block->freed))
    sim::violation("freed early: the video decoder has not returned a packet or its output");
}

bool has_start_code(std::string_view packet) {
  using namespace std::literals;
  return packet.starts_with("\0\0\1"sv) || packet.starts_with("\0\0\0\1"sv);
}

void check_format(const hi_vdec_pic_info& picture) {
  if (picture.pixel_format == kNv12) {
    require(picture.width && picture.width_stride >= picture.width && picture.width_stride % 16 == 0,
            kIllegalParameter, "NV12 needs a width_stride that is a multiple of 16");
    require(picture.height && picture.height_stride >= picture.height && picture.height_stride % 2 == 0,
            kIllegalParameter, "NV12 needs a height_stride that is a multiple of 2");
    return;
  }
  require(picture.pixel_format == kPlanarRgb, kUnsupported, "only planar RGB and NV12 are simulated");
  require(!(picture.width | picture.height | picture.width_stride | picture.height_stride), kUnsupported,
          "only dense RGB at the stream's size is simulated");
}

// Returns the frame's flag. The padding of NV12's rows is left as it was.
uint32_t write_output(const Job& job) {
  const hi_vdec_pic_info& picture = job.picture;
  size_t rgb_size = 3ul * job.width * job.height, stride = picture.width_stride;
  if (picture.pixel_format == kPlanarRgb) {
    if (rgb_size > job.output.size) return kBufferTooSmall;
    std::memcpy(job.output.data, job.pixels.data(), rgb_size);
    return 0;
  }
  if (picture.width != job.width || picture.height != job.height) return kFailedFrame;  // the chip would scale
  if (stride * picture.height_stride * 3 / 2 > job.output.size) return kBufferTooSmall;
  for (size_t row = 0; row < job.height * 3 / 2; ++row) {
    size_t place = row < job.height ? row : row - job.height + picture.height_stride;
    std::memcpy(job.output.data + place * stride, job.pixels.data() + rgb_size + row * job.width, job.width);
  }
  return 0;
}

}  // namespace

uint64_t new_ticket() {
  static std::atomic<uint64_t> last;
  return ++last;
}

void Channel::send(const hi_vdec_stream& stream, const hi_vdec_pic_info& picture) {
  require(is_started && !has_ended, kNotPermitted, "the channel is not receiving");
  if (stream.end_of_stream) {
    require(!stream.addr && !stream.len && !picture.vir_addr, kIllegalParameter, "the last packet must be empty");
    has_ended = true;
    return;
  }
  require(stream.addr && stream.len, kIllegalParameter, "the packet is empty");
  require(stream.end_of_frame == 1, kIllegalParameter, "a packet must be a whole frame");
  require(stream.len <= attributes.stream_buf_size, kIllegalParameter, "the packet exceeds stream_buf_size");
  require(matrix >= 0, kNotPermitted, "no colour matrix was set");
  require(queued.size() + ready.size() < kQueueLength, kBufferFull, "the queue is full");
  Job job{new_ticket(), stream, claim(stream.addr, stream.len, false, "a packet")};
  require(has_start_code({stream.addr, stream.len}), kIllegalParameter, "the packet is not Annex B");
  if (stream.need_display) {
    check_format(picture);
    job.picture = picture;
    job.output = claim(reinterpret_cast<char*>(picture.vir_addr), picture.buffer_size, true, "an output");
  }
  queued.push_back(std::move(job));
  ++received;
  was_polled = false;
  sim::count("launches", "VdecSend");
}

void Channel::work() {
  // Nothing happens until the queue is full or the stream has ended, and even then not at the first poll.
  bool is_due = ready.empty() && (has_ended || !is_started || queued.size() == kQueueLength);
  if (!is_due || is_stalled || !std::exchange(was_polled, true)) return;
  std::vector<Decoded> results;
  auto run = [&](uint64_t ticket, const std::string* packet) {
    for (Decoded& result : run_codec(decoder, attributes.type, matrix, ticket, packet))
      results.push_back(std::move(result));
  };
  for (Job& job : std::exchange(queued, {})) {
    check_alive(job);
    std::string packet(job.packet.data, job.packet.size);
    uint64_t ticket = job.ticket;
    held.emplace(ticket, std::move(job));
    run(ticket, &packet);
  }
  if (has_ended) {
    run(0, nullptr);
    for (auto& [ticket, job] : held) results.push_back({ticket, kTooFewReferences, 0, 0, ""});
  }
  for (Decoded& result : results) {
    auto entry = held.extract(result.ticket);
    if (!entry) continue;
    Job& job = ready.emplace_back(std::move(entry.mapped()));
    job.flag = result.flag, job.width = result.width, job.height = result.height;
    job.pixels = std::move(result.pixels);
  }
}

void Channel::fetch(hi_video_frame_info& frame, hi_vdec_stream& stream) {
  if (!ready.empty() && sim::injected_failure("VdecStall", sim::kOnDevice)) is_stalled = true;
  require(!ready.empty() && !is_stalled, kBufferEmpty, "no frame is ready");
  // The newest first, which is neither the order of decoding nor that of display.
  Job job = std::move(ready.back());
  ready.pop_back();
  check_alive(job);
  bool fits = job.width <= attributes.pic_width && job.height <= attributes.pic_height;
  if (!job.flag && !(fits && std::min(job.width, job.height) >= kSmallest)) job.flag = kFailedFrame;
  if (auto failure = sim::injected_failure("VdecFrame", sim::kOnDevice)) job.flag = failure->status;
  if (!job.flag && job.output.block) job.flag = write_output(job);

  frame = {};
  frame.width = job.width, frame.height = job.height, frame.pixel_format = job.picture.pixel_format;
  frame.width_stride[0] = std::max(job.width, job.picture.width_stride);
  frame.height_stride[0] = std::max(job.height, job.picture.height_stride);
  if (auto padding = sim::injected_failure("VdecStride", sim::kOnDevice)) frame.width_stride[0] = padding->status;
  frame.virt_addr[0] = job.output.data;
  frame.pts = job.stream.pts, frame.frame_flag = job.flag, frame.user_data[0] = job.ticket;
  stream = job.stream;
  lent.insert(job.ticket);
}

hi_vdec_chn_status Channel::status() const {
  hi_vdec_chn_status status{};
  status.type = attributes.type, status.is_started = is_started, status.recv_stream_frames = received;
  for (const Job& job : queued) status.left_stream_bytes += job.stream.len;
  status.left_stream_frames = queued.size();
  status.left_decoded_frames = held.size() + ready.size();
  status.dec_stream_frames = received - queued.size();
  return status;
}

void Channel::abandon() {
  if (!lent.empty()) sim::violation("unreleased frame: a video channel was reset or destroyed with one on loan");
  for (const Job& job : queued) check_alive(job);
  for (const Job& job : ready) check_alive(job);
  for (const auto& [ticket, job] : held) check_alive(job);
  if (received) run_codec(decoder, attributes.type, matrix, 0, nullptr);
  *this = Channel{attributes, new_ticket()};
}

}  // namespace vdec
