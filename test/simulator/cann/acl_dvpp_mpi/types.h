// The structs and codes of hi_mpi_vdec, with CANN's names and layouts.
#pragma once

#include <cstddef>
#include <cstdint>

struct hi_pic_buf_attr {
  uint32_t width, height, align, bit_width, pixel_format, compress_mode;
};

struct hi_vdec_chn_attr {
  uint32_t type, mode, pic_width, pic_height, stream_buf_size, frame_buf_size, frame_buf_cnt;
  uint32_t ref_frame_num, temporal_mvp_en, tmv_buf_size;
};

struct hi_vdec_stream {
  uint32_t end_of_frame, end_of_stream, need_display;
  uint64_t pts, private_data;
  uint32_t len;
  char* addr;
};

struct hi_vdec_pic_info {
  uint32_t width, height, width_stride, height_stride, pixel_format;
  uint64_t vir_addr;
  uint32_t buffer_size;
  int16_t offset_top, offset_bottom, offset_left, offset_right;
};

struct hi_video_frame_info {
  uint32_t width, height, field, pixel_format, video_format, compress_mode, dynamic_range, color_gamut;
  uint32_t header_stride[3], width_stride[3], height_stride[3];
  uint64_t header_phys_addr[3], phys_addr[3];
  void *header_virt_addr[3], *virt_addr[3];
  uint32_t time_ref;
  uint64_t pts, user_data[2];
  uint32_t frame_flag;
  uint64_t supplement[14];
  uint32_t pool_id, mod_id;
};

struct hi_vdec_chn_status {
  uint32_t type, left_stream_bytes, left_stream_frames, left_decoded_frames, is_started;
  uint32_t recv_stream_frames, dec_stream_frames;
  int32_t dec_err[9];
  uint32_t width, height;
  uint64_t latest_frame_pts;
};

static_assert(sizeof(hi_pic_buf_attr) == 24 && offsetof(hi_pic_buf_attr, compress_mode) == 20);
static_assert(sizeof(hi_vdec_chn_attr) == 40 && offsetof(hi_vdec_chn_attr, ref_frame_num) == 28);
static_assert(sizeof(hi_vdec_stream) == 48 && offsetof(hi_vdec_stream, pts) == 16 &&
              offsetof(hi_vdec_stream, len) == 32 && offsetof(hi_vdec_stream, addr) == 40);
static_assert(sizeof(hi_vdec_pic_info) == 48 && offsetof(hi_vdec_pic_info, vir_addr) == 24 &&
              offsetof(hi_vdec_pic_info, offset_right) == 42);
static_assert(sizeof(hi_video_frame_info) == 328 && offsetof(hi_video_frame_info, width_stride) == 44 &&
              offsetof(hi_video_frame_info, virt_addr) == 144 && offsetof(hi_video_frame_info, pts) == 176 &&
              offsetof(hi_video_frame_info, frame_flag) == 200 && offsetof(hi_video_frame_info, mod_id) == 324);
static_assert(sizeof(hi_vdec_chn_status) == 80 && offsetof(hi_vdec_chn_status, width) == 64 &&
              offsetof(hi_vdec_chn_status, latest_frame_pts) == 72);

namespace vdec {

constexpr uint32_t kH264 = 96, kH265 = 265, kFrameMode = 1, kNv12 = 1, kPlanarRgb = 69, kModule = 5;
constexpr uint32_t kFailedFrame = 1, kTooFewReferences = 3, kBufferTooSmall = 4;

enum Status : uint32_t {
  kBadChannelId = 0xA0058002,
  kIllegalParameter = 0xA0058003,
  kExists = 0xA0058004,
  kNoSuchChannel = 0xA0058005,
  kNullPointer = 0xA0058006,
  kUnsupported = 0xA0058008,
  kNotPermitted = 0xA0058009,
  kNoMemory = 0xA005800C,
  kBufferEmpty = 0xA005800E,
  kBufferFull = 0xA005800F,
  kNotInitialised = 0xA0058010,
  kBadAddress = 0xA0058011,
};

}  // namespace vdec
