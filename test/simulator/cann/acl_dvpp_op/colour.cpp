// Operators that mix an image with another version of itself, or turn its hue.
#include "dvpp.h"

using namespace dvpp;

namespace {

float luma(const Image& image, int y, int x) {
  if (image.channels == 1) return image.at(0, y, x);
  float value = 0.299f * image.at(0, y, x) + 0.587f * image.at(1, y, x) + 0.114f * image.at(2, y, x);
  return image.is_float ? value : std::round(value);
}

void require_factor(float factor) { require(factor >= 0 && std::isfinite(factor), "factor must be 0 or more"); }

template <class Other>
void blend(const Image& in, const Image& out, float factor, Other other) {
  out.fill([&](int c, int y, int x) {
    float base = other(c, y, x);
    float value = std::clamp(base + factor * (in.at(c, y, x) - base), 0.f, in.white());
    return in.is_float ? value : std::floor(value);
  });
}

float smoothed(const Image& image, int c, int y, int x) {
  if (y == 0 || x == 0 || y == image.height - 1 || x == image.width - 1) return image.at(c, y, x);
  float sum = 4 * image.at(c, y, x);
  for (int dy = -1; dy <= 1; ++dy)
    for (int dx = -1; dx <= 1; ++dx) sum += image.at(c, y + dy, x + dx);
  return image.is_float ? sum / 13 : std::round(sum / 13);
}

float with_hue_turned(const Image& image, int c, int y, int x, float turns) {
  if (image.channels == 1) return image.at(0, y, x);
  float r = image.at(0, y, x), g = image.at(1, y, x), b = image.at(2, y, x);
  float top = std::max({r, g, b}), chroma = top - std::min({r, g, b});
  if (chroma == 0) return top;
  float sixths = top == r ? (g - b) / chroma : top == g ? 2 + (b - r) / chroma : 4 + (r - g) / chroma;
  // A channel is full within one sixth of a turn from its own hue, and empty beyond two.
  float distance = std::abs(std::remainder(sixths + 6 * turns - 2 * c, 6.f));
  return top - chroma * std::clamp(distance - 1, 0.f, 1.f);
}

}  // namespace

DVPP_OPERATOR(AdjustBrightness, (const aclTensor* self, float factor, aclTensor* result), (self, factor, result)) {
  auto [in, out] = same_size_images(call, self, result);
  require_factor(factor);
  return [=] { blend(in, out, factor, [](int, int, int) { return 0.f; }); };
}

DVPP_OPERATOR(AdjustContrast, (const aclTensor* self, float factor, aclTensor* result), (self, factor, result)) {
  auto [in, out] = same_size_images(call, self, result);
  require_factor(factor);
  call.workspace_size = kWorkspaceSize;
  return [=] {
    double sum = 0;
    for (int y = 0; y < in.height; ++y)
      for (int x = 0; x < in.width; ++x) sum += luma(in, y, x);
    blend(in, out, factor, [mean = float(sum / in.height / in.width)](int, int, int) { return mean; });
  };
}

DVPP_OPERATOR(AdjustSaturation, (const aclTensor* self, float factor, aclTensor* result), (self, factor, result)) {
  auto [in, out] = same_size_images(call, self, result);
  require(factor > 0 && std::isfinite(factor), "factor must be above 0");
  return [=] { blend(in, out, factor, [&](int, int y, int x) { return luma(in, y, x); }); };
}

DVPP_OPERATOR(AdjustSharpness, (const aclTensor* self, float factor, aclTensor* result), (self, factor, result)) {
  auto [in, out] = same_size_images(call, self, result);
  require_factor(factor);
  return [=] { blend(in, out, factor, [&](int c, int y, int x) { return smoothed(in, c, y, x); }); };
}

DVPP_OPERATOR(AdjustHue, (const aclTensor* self, float factor, aclTensor* result), (self, factor, result)) {
  auto [in, out] = same_size_images(call, self, result);
  require(std::abs(factor) <= 0.5f, "factor must be in [-0.5, 0.5]");
  return [=] { out.fill([&](int c, int y, int x) { return with_hue_turned(in, c, y, x, factor); }); };
}

DVPP_OPERATOR(RgbToGrayscale, (const aclTensor* self, uint32_t outputChannelsNum, aclTensor* result),
              (self, outputChannelsNum, result)) {
  auto [in, out] = any_images(call, self, result, kSmall);
  require(in.channels == 3, "self must have 3 channels");
  require(uint32_t(out.channels) == outputChannelsNum, "out must have outputChannelsNum channels");
  require(in.is_float == out.is_float, "self and out must have the same dtype");
  require_size(out, in.height, in.width);
  // The vendor's hardware tests demand equality with torchvision, which truncates.
  return [=] {
    out.fill([&](int, int y, int x) {
      float gray = 0.2989f * in.at(0, y, x) + 0.587f * in.at(1, y, x) + 0.114f * in.at(2, y, x);
      return in.is_float ? gray : std::floor(gray);
    });
  };
}
