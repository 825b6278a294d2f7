#include "dvpp.h"

namespace dvpp {

Image image_of(const cann::Tensor& tensor, const char* parameter, Range range) {
  bool planar = tensor.format == ACL_FORMAT_NCHW;
  require(planar || tensor.format == ACL_FORMAT_NHWC, parameter, " must be tagged NCHW or NHWC");
  require(tensor.shape.size() == 4, parameter, " must have 4 dimensions");
  require(tensor.shape[0] == 1, parameter, " must have N = 1, not ", tensor.shape[0]);
  require(tensor.dtype == ACL_UINT8 || tensor.dtype == ACL_FLOAT, parameter, " must be uint8 or float32");
  int c = planar ? 1 : 3, y = planar ? 2 : 1, x = y + 1;
  int64_t channels = tensor.shape[c], height = tensor.shape[y], width = tensor.shape[x];
  require(channels == 1 || channels == 3, parameter, " must have 1 or 3 channels, not ", channels);
  require(width >= range.min_width && width <= range.max_width && height >= range.min_height &&
              height <= range.max_height,
          parameter, " is ", width, "x", height, ", outside the range ", range.min_width, "x", range.min_height,
          " to ", range.max_width, "x", range.max_height);
  return {cann::first_byte(tensor), tensor.dtype == ACL_FLOAT, tensor.format, int(channels), int(height),
          int(width), tensor.strides[c], tensor.strides[y], tensor.strides[x]};
}

void require_size(const Image& out, int64_t height, int64_t width) {
  require(out.height == height && out.width == width, "out must be ", width, "x", height, ", not ", out.width, "x",
          out.height);
}

void require_uint8(const Image& image) { require(!image.is_float, "the image must be uint8"); }

Images any_images(Call& call, const aclTensor* self, const aclTensor* out, Range range) {
  Images images{image_of(*call.input(self, "self"), "self", range), image_of(*call.output(out, "out"), "out", range)};
  require(images.in.format == images.out.format, "self and out must have the same layout");
  return images;
}

Images matching_images(Call& call, const aclTensor* self, const aclTensor* out, Range range) {
  Images images = any_images(call, self, out, range);
  require(images.in.is_float == images.out.is_float, "self and out must have the same dtype");
  require(images.in.channels == images.out.channels, "self and out must have the same channels");
  return images;
}

Images same_size_images(Call& call, const aclTensor* self, const aclTensor* out, Range range) {
  Images images = matching_images(call, self, out, range);
  require_size(images.out, images.in.height, images.in.width);
  return images;
}

Image region(const Image& image, uint32_t top, uint32_t left, uint32_t height, uint32_t width) {
  require(int64_t(top) + height <= image.height && int64_t(left) + width <= image.width,
          "the box must lie inside the image");
  Image view = image;
  view.data += image.index(0, top, left) * (image.is_float ? sizeof(float) : 1);
  view.height = height;
  view.width = width;
  return view;
}

}  // namespace dvpp
