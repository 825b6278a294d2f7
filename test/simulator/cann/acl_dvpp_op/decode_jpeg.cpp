// The hardware decoder alone, without the slow software path that CANN may try after it.
#include <string_view>

#include "jpeg.h"
#include "runtime/ledger.h"

#include <jerror.h>

using namespace dvpp;

namespace {

struct Decoder : Codec<jpeg_decompress_struct> {
  int frame_marker = 0;
};

void on_message(j_common_ptr codec, int level) {
  int code = codec->err->msg_code;
  // libjpeg tells baseline from extended files only in this trace message.
  if (code == JTRC_SOF)
    static_cast<Decoder*>(reinterpret_cast<j_decompress_ptr>(codec))->frame_marker = codec->err->msg_parm.i[0];
  bool harmless = code == JWRN_EXTRANEOUS_DATA || code == JWRN_JFIF_MAJOR || code == JWRN_NOT_SEQUENTIAL;
  if (level < 0 && !harmless) throw_libjpeg_message(codec);
}

int exif_orientation(std::string_view segment) {
  constexpr int kOrientationTag = 0x0112, kEntrySize = 12;
  if (!segment.starts_with(std::string_view("Exif\0\0", 6))) return 1;
  std::string_view tiff = segment.substr(6);
  auto number = [&](size_t at, size_t size) {
    size_t value = 0;
    for (size_t i = 0; i < size && at + size <= tiff.size(); ++i)
      value = value << 8 | uint8_t(tiff[at + (tiff[0] == 'M' ? i : size - 1 - i)]);
    return value;
  };
  size_t directory = number(4, 4);
  for (size_t i = 0, entry = directory + 2; i < number(directory, 2); ++i, entry += kEntrySize)
    if (number(entry, 2) == kOrientationTag) return number(entry + 8, 2);
  return 1;
}

void require_hardware_kind(const Decoder& decoder) {
  require(decoder.frame_marker == 0xC0, "only baseline Huffman files are supported");
  require(decoder.jpeg_color_space == JCS_YCbCr || decoder.jpeg_color_space == JCS_GRAYSCALE,
          "only YCbCr and gray files are supported");
  for (int i = 0; i < decoder.num_components; ++i) {
    int most = i == 0 ? 2 : 1;
    const jpeg_component_info& component = decoder.comp_info[i];
    require(component.h_samp_factor <= most && component.v_samp_factor <= most, "unsupported chroma subsampling");
  }
  for (jpeg_saved_marker_ptr marker = decoder.marker_list; marker; marker = marker->next) {
    int orientation = exif_orientation({reinterpret_cast<char*>(marker->data), marker->data_length});
    require(orientation < 2 || orientation > 8, "the file has the EXIF orientation ", orientation);
  }
}

// The hardware equals libjpeg-turbo 1.5.3, which adds 1 before dividing where later releases add 1 or 2.
// `image` holds Y, Cb and Cr, with each row of chroma given twice.
void finish_440(const Image& image) {
  std::vector<uint8_t> planes(image.data, image.data + 3 * image.height * image.width);
  Image coded = image;
  coded.data = reinterpret_cast<char*>(planes.data());
  image.fill([&](int c, int y, int x) {
    int other_row = std::clamp(y % 2 ? y + 1 : y - 1, 0, image.height - 1);
    auto chroma = [&](int plane) { return int(3 * coded.at(plane, y, x) + coded.at(plane, other_row, x) + 1) / 4 - 128; };
    int scaled = c == 0 ? 91881 * chroma(2) : c == 1 ? -22554 * chroma(1) - 46802 * chroma(2) : 116130 * chroma(1);
    return coded.at(0, y, x) + ((scaled + 32768) >> 16);
  });
}

void decode(std::string_view file, Image out) {
  require(file.ends_with("\xFF\xD9"), "the file does not end with FF D9");
  Decoder decoder;
  decoder.errors.emit_message = on_message;
  jpeg_create_decompress(&decoder);
  jpeg_mem_src(&decoder, reinterpret_cast<const uint8_t*>(file.data()), file.size());
  jpeg_save_markers(&decoder, JPEG_APP0 + 1, 0xFFFF);
  jpeg_read_header(&decoder, TRUE);
  require_hardware_kind(decoder);
  require_size(out, decoder.image_height, decoder.image_width);
  decoder.out_color_space = out.channels == 1 ? JCS_GRAYSCALE : JCS_RGB;
  bool is_440 = out.channels == 3 && decoder.num_components == 3 && decoder.max_h_samp_factor == 1 &&
                decoder.max_v_samp_factor == 2;
  if (is_440) decoder.out_color_space = JCS_YCbCr, decoder.do_fancy_upsampling = FALSE;
  if (sim::is_on(sim::text("coarse chroma ", decoder.max_h_samp_factor, "x", decoder.max_v_samp_factor)))
    decoder.do_fancy_upsampling = FALSE;
  jpeg_start_decompress(&decoder);
  std::vector<uint8_t> row(out.width * out.channels);
  for (int y = 0; y < out.height; ++y) {
    uint8_t* samples = row.data();
    jpeg_read_scanlines(&decoder, &samples, 1);
    for (int c = 0; c < out.channels; ++c)
      for (int x = 0; x < out.width; ++x) out.data[out.index(c, y, x)] = samples[x * out.channels + c];
  }
  jpeg_finish_decompress(&decoder);
  if (is_440) finish_440(out);
  require(decoder.src->bytes_in_buffer == 0, "the file goes on after the picture's end");
}

}  // namespace

DVPP_OPERATOR(DecodeJpeg, (const aclTensor* self, uint32_t channels, bool tryRecoverTruncated, aclTensor* result),
              (self, channels, tryRecoverTruncated, result)) {
  auto bytes = call.input(self, "self");
  require_byte_string(*bytes, "self");
  Image out = image_of(*call.output(result, "out"), "out", {32, 32, 16384, 16384});
  require_uint8(out);
  require(uint32_t(out.channels) == channels, "out must have ", channels, " channels");
  require(tryRecoverTruncated, "tryRecoverTruncated must be true");
  call.workspace_size = kWorkspaceSize;
  return [out, file = std::string_view(cann::first_byte(*bytes), bytes->shape[0])] { decode(file, out); };
}
