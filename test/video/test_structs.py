"""The decoder's structs have the sizes and offsets of CANN's headers."""

import ctypes

import pytest

from torchvision_npu.engines.dvpp import vdec_abi as abi

LAYOUTS = {
    abi.PicBufAttr: (24, "width 0 height 4 align 8 bit_width 12 pixel_format 16 compress_mode 20"),
    abi.ChnAttr: (
        40,
        "type 0 mode 4 pic_width 8 pic_height 12 stream_buf_size 16 frame_buf_size 20 frame_buf_cnt 24 "
        "ref_frame_num 28 temporal_mvp_en 32 tmv_buf_size 36",
    ),
    abi.Stream: (48, "end_of_frame 0 end_of_stream 4 need_display 8 pts 16 private_data 24 len 32 addr 40"),
    abi.PicInfo: (
        48,
        "width 0 height 4 width_stride 8 height_stride 12 pixel_format 16 vir_addr 24 buffer_size 32 "
        "offset_top 36 offset_bottom 38 offset_left 40 offset_right 42",
    ),
    abi.FrameInfo: (
        328,
        "width 0 height 4 field 8 pixel_format 12 video_format 16 compress_mode 20 dynamic_range 24 "
        "color_gamut 28 header_stride 32 width_stride 44 height_stride 56 header_phys_addr 72 phys_addr 96 "
        "header_virt_addr 120 virt_addr 144 time_ref 168 pts 176 user_data 184 frame_flag 200 "
        "supplement 208 pool_id 320 mod_id 324",
    ),
    abi.ChnStatus: (
        80,
        "type 0 left_stream_bytes 4 left_stream_frames 8 left_decoded_frames 12 is_started 16 "
        "recv_stream_frames 20 dec_stream_frames 24 dec_err 28 width 64 height 68 latest_frame_pts 72",
    ),
}


@pytest.mark.parametrize("struct", LAYOUTS, ids=lambda struct: struct.__name__)
def test_layout(struct):
    offsets = " ".join(f"{name} {getattr(struct, name).offset}" for name, _ in struct._fields_)
    assert (ctypes.sizeof(struct), offsets) == LAYOUTS[struct]
