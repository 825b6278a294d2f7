// What the DVPP operators share: their view of an image, and the rules common to all of them.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "cann/operator.h"

namespace dvpp {

using cann::Call;
using cann::require;
using cann::Work;

struct Range {
  int min_width, min_height, max_width, max_height;
};

constexpr Range kSmall{6, 4, 4096, 8192};
constexpr Range kLarge{6, 4, 32768, 32768};

enum Interpolation : uint32_t { kBilinear = 0, kNearest = 1, kBicubic = 2 };
enum Padding : uint32_t { kConstant = 0, kEdge = 1, kReflect = 2, kSymmetric = 3 };

// Nonzero for some operators, so that callers handle both cases.
constexpr uint64_t kWorkspaceSize = 4096;

struct Image {
  char* data;
  bool is_float;
  aclFormat format;
  int channels, height, width;
  int64_t channel_step, row_step, column_step;

  float white() const { return is_float ? 1 : 255; }
  int64_t index(int c, int y, int x) const { return c * channel_step + y * row_step + x * column_step; }

  float at(int c, int y, int x) const {
    int64_t i = index(c, y, x);
    return is_float ? reinterpret_cast<float*>(data)[i] : reinterpret_cast<uint8_t*>(data)[i];
  }

  // Rounds and saturates for uint8.
  void set(int c, int y, int x, float value) const {
    int64_t i = index(c, y, x);
    if (is_float) reinterpret_cast<float*>(data)[i] = value;
    else reinterpret_cast<uint8_t*>(data)[i] = uint8_t(std::min(255.f, std::max(0.f, value + 0.5f)));
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (int c = 0; c < channels; ++c)
      for (int y = 0; y < height; ++y)
        for (int x = 0; x < width; ++x) visit(c, y, x);
  }

  template <class Value>
  void fill(Value value) const {
    for_each([&](int c, int y, int x) { set(c, y, x, value(c, y, x)); });
  }
};

struct Images {
  Image in, out;
};

void require_ready(const std::string& name);
Image image_of(const cann::Tensor& tensor, const char* parameter, Range range);
void require_size(const Image& out, int64_t height, int64_t width);
void require_uint8(const Image& image);
// Both in range, with one layout.
Images any_images(Call& call, const aclTensor* self, const aclTensor* out, Range range);
// Also with one dtype and channel count.
Images matching_images(Call& call, const aclTensor* self, const aclTensor* out, Range range);
// Also of one size.
Images same_size_images(Call& call, const aclTensor* self, const aclTensor* out, Range range = kSmall);
// A view of a box, which must lie inside the image.
Image region(const Image& image, uint32_t top, uint32_t left, uint32_t height, uint32_t width);

// The row or column that stands in for `i` beyond the border, or -1 for the fill colour.
inline int source_index(int i, int size, uint32_t padding) {
  if (i >= 0 && i < size) return i;
  if (padding == kConstant) return -1;
  if (padding == kEdge) return std::clamp(i, 0, size - 1);
  int repeats_border = padding == kSymmetric;
  return i < 0 ? -i - repeats_border : 2 * (size - 1) - i + repeats_border;
}

inline float padded_at(const Image& image, int c, int y, int x, uint32_t padding, float fill) {
  y = source_index(y, image.height, padding);
  x = source_index(x, image.width, padding);
  return y < 0 || x < 0 ? fill : image.at(c, y, x);
}

}  // namespace dvpp

#define DVPP_OPERATOR(Name, parameters, arguments) \
  CANN_OPERATOR(acldvpp, Name, dvpp::require_ready, parameters, arguments)
