// One decoding channel. A packet's job moves from `queued` to `held` to `ready` to `lent`.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "runtime/memory.h"
#include "types.h"

namespace vdec {

struct Refusal {
  uint32_t status;
  std::string reason;
};

inline void require(bool condition, uint32_t status, const char* reason) {
  if (!condition) throw Refusal{status, reason};
}

struct Job {
  uint64_t ticket;
  hi_vdec_stream stream;
  sim::Span packet{}, output{};
  hi_vdec_pic_info picture{};
  uint32_t flag = 0, width = 0, height = 0;
  std::string pixels{};
};

struct Channel {
  hi_vdec_chn_attr attributes;
  uint64_t decoder;  // names the codec's state, which a reset replaces
  int matrix = -1;
  bool is_started = false, has_ended = false, is_stalled = false, was_polled = false;
  uint32_t received = 0;
  std::vector<Job> queued{}, ready{};
  std::map<uint64_t, Job> held{};
  std::set<uint64_t> lent{};

  void send(const hi_vdec_stream& stream, const hi_vdec_pic_info& picture);
  // Takes no lock on entry, because the codec needs Python's.
  void work();
  void fetch(hi_video_frame_info& frame, hi_vdec_stream& stream);
  hi_vdec_chn_status status() const;
  void abandon();
};

uint64_t new_ticket();

// The pixels come from PyAV, through npu_simulator.video. A null packet ends the decoder.
struct Decoded {
  uint64_t ticket;
  uint32_t flag, width, height;
  std::string pixels;  // dense planar RGB, then dense NV12
};
std::vector<Decoded> run_codec(uint64_t decoder, uint32_t type, int matrix, uint64_t ticket,
                               const std::string* packet);

}  // namespace vdec
