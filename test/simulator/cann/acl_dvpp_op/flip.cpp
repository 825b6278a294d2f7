#include "dvpp.h"

using namespace dvpp;

DVPP_OPERATOR(HorizontalFlip, (const aclTensor* self, aclTensor* result), (self, result)) {
  auto [in, out] = same_size_images(call, self, result);
  return [=] { out.fill([&](int c, int y, int x) { return in.at(c, y, in.width - 1 - x); }); };
}

DVPP_OPERATOR(VerticalFlip, (const aclTensor* self, aclTensor* result), (self, result)) {
  auto [in, out] = same_size_images(call, self, result);
  return [=] { out.fill([&](int c, int y, int x) { return in.at(c, in.height - 1 - y, x); }); };
}
