// Operators that change the dtype or the layout.
#include "dvpp.h"

using namespace dvpp;

namespace {

void require_same_shape(const Image& in, const Image& out) {
  require(in.channels == out.channels, "self and out must have the same channels");
  require_size(out, in.height, in.width);
}

Images images_to_float(Call& call, const aclTensor* self, const aclTensor* result) {
  Images images = any_images(call, self, result, kSmall);
  require(images.out.is_float, "out must be float32");
  require_same_shape(images.in, images.out);
  return images;
}

Work transposing(Call& call, const aclTensor* self, const aclTensor* result, aclFormat from) {
  Image in = image_of(*call.input(self, "self"), "self", kSmall);
  Image out = image_of(*call.output(result, "out"), "out", kSmall);
  require(in.format == from && out.format != from, "self or out has the wrong layout");
  require(in.is_float == out.is_float, "self and out must have the same dtype");
  require_same_shape(in, out);
  return [=] { out.fill([&](int c, int y, int x) { return in.at(c, y, x); }); };
}

}  // namespace

DVPP_OPERATOR(ImgToTensor, (const aclTensor* self, aclTensor* result), (self, result)) {
  auto [in, out] = images_to_float(call, self, result);
  require_uint8(in);
  return [=] { out.fill([&](int c, int y, int x) { return in.at(c, y, x) / 255; }); };
}

DVPP_OPERATOR(Normalize,
              (const aclTensor* self, const aclFloatArray* mean, const aclFloatArray* deviation, aclTensor* result),
              (self, mean, deviation, result)) {
  auto [in, out] = images_to_float(call, self, result);
  require(in.channels == 3, "self must have 3 channels");
  auto means = call.floats(mean, "mean", 3), deviations = call.floats(deviation, "std", 3);
  for (float value : deviations) require(value != 0, "std must not be 0");
  return [=] { out.fill([&](int c, int y, int x) { return (in.at(c, y, x) - means[c]) / deviations[c]; }); };
}

DVPP_OPERATOR(HWC2CHW, (const aclTensor* self, aclTensor* result), (self, result)) {
  return transposing(call, self, result, ACL_FORMAT_NHWC);
}

DVPP_OPERATOR(CHW2HWC, (const aclTensor* self, aclTensor* result), (self, result)) {
  return transposing(call, self, result, ACL_FORMAT_NCHW);
}
