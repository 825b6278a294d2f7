// Operators that move or overwrite rectangles.
#include "dvpp.h"

using namespace dvpp;

DVPP_OPERATOR(Crop,
              (const aclTensor* self, uint32_t top, uint32_t left, uint32_t height, uint32_t width, aclTensor* result),
              (self, top, left, height, width, result)) {
  auto [in, out] = matching_images(call, self, result, kLarge);
  Image box = region(in, top, left, height, width);
  require_size(out, height, width);
  return [=] { out.fill([&](int c, int y, int x) { return box.at(c, y, x); }); };
}

DVPP_OPERATOR(Pad,
              (const aclTensor* self, const aclIntArray* padding, uint32_t paddingMode, const aclFloatArray* fill,
               aclTensor* result),
              (self, padding, paddingMode, fill, result)) {
  auto [in, out] = matching_images(call, self, result, kLarge);
  auto sides = call.ints(padding, "padding", 4);
  auto colour = call.floats(fill, "fill", 3);
  require(paddingMode <= kSymmetric, "unknown paddingMode ", paddingMode);
  for (int i = 0; i < 4; ++i) {
    require(sides[i] >= 0 && sides[i] < 2048, "padding must be in [0, 2048), not ", sides[i]);
    int mirrorable = (i % 2 ? in.height : in.width) - (paddingMode == kReflect);
    require(paddingMode < kReflect || sides[i] <= mirrorable, "mirrored padding must be smaller than the image");
  }
  int left = sides[0], top = sides[1], right = sides[2], bottom = sides[3];
  require_size(out, top + in.height + bottom, left + in.width + right);
  return [=] {
    out.fill([&](int c, int y, int x) { return padded_at(in, c, y - top, x - left, paddingMode, colour[c]); });
  };
}

DVPP_OPERATOR(Erase,
              (const aclTensor* self, uint32_t top, uint32_t left, uint32_t height, uint32_t width,
               const aclFloatArray* value, aclTensor* result),
              (self, top, left, height, width, value, result)) {
  call.allows_in_place = true;
  auto [in, out] = same_size_images(call, self, result);
  auto colour = call.floats(value, "value", in.channels);
  for (float level : colour) require(level >= 0 && level <= in.white(), "value must be in [0, ", in.white(), "]");
  require(height > 0 && width > 0, "the box is empty");
  Image box = region(out, top, left, height, width);
  return [=] {
    out.fill([&](int c, int y, int x) { return in.at(c, y, x); });
    box.fill([&](int c, int, int) { return colour[c]; });
  };
}
