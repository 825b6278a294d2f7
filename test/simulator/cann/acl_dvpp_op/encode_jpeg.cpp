#include "jpeg.h"

using namespace dvpp;

namespace {

int64_t round_up(int64_t value, int64_t multiple) { return (value + multiple - 1) / multiple * multiple; }

int64_t required_capacity(const Image& image) {
  return round_up(round_up(image.width, 16) * round_up(image.height, 16) * 3 / 2 + 640 + 128, 2 << 20);
}

// Returns the file's length.
int64_t encode(Image in, int quality, char* buffer, size_t capacity) {
  jpeg_destination_mgr destination{
      .next_output_byte = reinterpret_cast<uint8_t*>(buffer),
      .free_in_buffer = capacity,
      .init_destination = [](j_compress_ptr) {},
      .empty_output_buffer = [](j_compress_ptr) -> boolean {
        throw cann::Refusal{cann::kRuntimeFailure, "the file does not fit in out"};
      },
      .term_destination = [](j_compress_ptr) {},
  };
  Codec<jpeg_compress_struct> encoder;
  jpeg_create_compress(&encoder);
  encoder.dest = &destination;
  encoder.image_width = in.width;
  encoder.image_height = in.height;
  encoder.input_components = in.channels;
  encoder.in_color_space = in.channels == 1 ? JCS_GRAYSCALE : JCS_RGB;
  jpeg_set_defaults(&encoder);
  jpeg_set_quality(&encoder, quality, TRUE);
  jpeg_start_compress(&encoder, TRUE);
  std::vector<uint8_t> row(in.width * in.channels);
  for (int y = 0; y < in.height; ++y) {
    uint8_t* samples = row.data();
    for (int c = 0; c < in.channels; ++c)
      for (int x = 0; x < in.width; ++x) samples[x * in.channels + c] = in.data[in.index(c, y, x)];
    jpeg_write_scanlines(&encoder, &samples, 1);
  }
  jpeg_finish_compress(&encoder);
  return capacity - destination.free_in_buffer;
}

}  // namespace

DVPP_OPERATOR(EncodeJpeg, (const aclTensor* self, uint32_t quality, aclTensor* result), (self, quality, result)) {
  Image in = image_of(*call.input(self, "self"), "self", {32, 32, 8192, 8192});
  require_uint8(in);
  require(in.width % 2 == 0 && in.height % 2 == 0, "the width and height must be even");
  require(quality >= 1 && quality <= 100, "quality must be in [1, 100], not ", quality);
  auto out = call.output(result, "out");
  require_byte_string(*out, "out");
  require(!out->has_served_encoder, "an out descriptor serves one call only");
  require(out->shape[0] >= required_capacity(in), "out must hold ", required_capacity(in), " bytes");
  out->has_served_encoder = true;
  call.workspace_size = kWorkspaceSize;
  auto length = std::make_shared<int64_t>(out->shape[0]);
  call.deliver = [=] { out->shape[0] = *length; };
  return [=] { *length = encode(in, quality, cann::first_byte(*out), out->shape[0]); };
}
