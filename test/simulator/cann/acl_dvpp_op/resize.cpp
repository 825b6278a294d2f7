// Half-pixel sampling with no antialiasing, however far the image shrinks.
#include "dvpp.h"

using namespace dvpp;

namespace {

struct Tap {
  int index;
  float weight;
};

float cubic_weight(float distance) {
  constexpr float a = -0.75f;
  float d = std::abs(distance);
  return d <= 1 ? ((a + 2) * d - (a + 3)) * d * d + 1 : a * (((d - 5) * d + 8) * d - 4);
}

template <int kTaps>
std::vector<std::array<Tap, kTaps>> taps_along(int from, int to) {
  std::vector<std::array<Tap, kTaps>> taps(to);
  float scale = float(from) / to;
  for (int i = 0; i < to; ++i) {
    float position = kTaps == 1 ? i * scale : (i + 0.5f) * scale - 0.5f;
    int first = int(std::floor(position)) - (kTaps - 1) / 2;
    for (int k = 0; k < kTaps; ++k) {
      float distance = position - (first + k);
      float weight = kTaps == 1 ? 1 : kTaps == 2 ? 1 - std::abs(distance) : cubic_weight(distance);
      taps[i][k] = {std::clamp(first + k, 0, from - 1), weight};
    }
  }
  return taps;
}

template <int kTaps>
void resample(Image in, Image out) {
  auto rows = taps_along<kTaps>(in.height, out.height), columns = taps_along<kTaps>(in.width, out.width);
  out.fill([&](int c, int y, int x) {
    float sum = 0;
    for (Tap row : rows[y])
      for (Tap column : columns[x]) sum += row.weight * column.weight * in.at(c, row.index, column.index);
    return sum;
  });
}

Work resizing(Call& call, Image in, Image out, uint32_t mode) {
  require(mode <= kBicubic, "unknown interpolationMode ", mode);
  require(out.width <= 4096 || (in.width >= 128 && in.height >= 16),
          "an output wider than 4096 needs an input of 128x16 or more");
  call.workspace_size = kWorkspaceSize;
  auto kernel = mode == kNearest ? resample<1> : mode == kBilinear ? resample<2> : resample<4>;
  return [=] { kernel(in, out); };
}

}  // namespace

DVPP_OPERATOR(Resize, (const aclTensor* self, uint32_t interpolationMode, aclTensor* result),
              (self, interpolationMode, result)) {
  auto [in, out] = matching_images(call, self, result, kLarge);
  return resizing(call, in, out, interpolationMode);
}

DVPP_OPERATOR(CropAndResize,
              (const aclTensor* self, uint32_t top, uint32_t left, uint32_t height, uint32_t width,
               const aclIntArray* size, uint32_t interpolationMode, aclTensor* result),
              (self, top, left, height, width, size, interpolationMode, result)) {
  auto [in, out] = matching_images(call, self, result, kLarge);
  auto sides = call.ints(size, "size", 2);
  require_size(out, sides[0], sides[1]);
  require(width >= 6 && height >= 4, "the box must be 6x4 or more");
  return resizing(call, region(in, top, left, height, width), out, interpolationMode);
}
