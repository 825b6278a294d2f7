// Coordinates count pixels from the top-left corner, with pixel centres on whole numbers.
#include <numbers>

#include "dvpp.h"

using namespace dvpp;

namespace {

// Row-major 3x3, from output to input.
using Matrix = std::array<double, 9>;

Work warping(Call& call, Image in, Image out, Matrix m, uint32_t interpolation, uint32_t padding,
             const aclFloatArray* fill) {
  require(interpolation <= kNearest, "interpolationMode must be 0 or 1, not ", interpolation);
  require(padding <= kEdge, "paddingMode must be 0 or 1, not ", padding);
  for (double entry : m) require(std::isfinite(entry), "the transform is singular or not finite");
  auto colour = call.floats(fill, "fill", 3);
  return [=] {
    out.fill([&](int c, int y, int x) -> float {
      auto pixel = [&](int row, int column) { return padded_at(in, c, row, column, padding, colour[c]); };
      // Bounded, so that a point at infinity still converts to an int.
      auto coordinate = [&](int row, double size) {
        double value = (m[3 * row] * x + m[3 * row + 1] * y + m[3 * row + 2]) / (m[6] * x + m[7] * y + m[8]);
        return std::min(size + 1, std::max(-2.0, value));
      };
      double u = coordinate(0, in.width), v = coordinate(1, in.height);
      if (interpolation == kNearest) return pixel(std::floor(v + 0.5), std::floor(u + 0.5));
      int left = std::floor(u), top = std::floor(v);
      auto along = [&](int row) { return std::lerp(pixel(row, left), pixel(row, left + 1), float(u - left)); };
      return std::lerp(along(top), along(top + 1), float(v - top));
    });
  };
}

double to_15_decimals(double value) { return std::round(value * 1e15) / 1e15; }

int64_t expanded_side(double side, double reach) { return std::ceil(side / 2 + reach) - std::floor(side / 2 - reach); }

}  // namespace

DVPP_OPERATOR(WarpAffine,
              (const aclTensor* self, const aclFloatArray* matrix, uint32_t interpolationMode, uint32_t paddingMode,
               const aclFloatArray* fill, aclTensor* result),
              (self, matrix, interpolationMode, paddingMode, fill, result)) {
  auto [in, out] = same_size_images(call, self, result, kLarge);
  auto forward = call.floats(matrix, "matrix", 6);
  double a = forward[0], b = forward[1], dx = forward[2], c = forward[3], d = forward[4], dy = forward[5];
  double det = a * d - b * c;
  Matrix inverse{d / det, -b / det, (b * dy - d * dx) / det, -c / det, a / det, (c * dx - a * dy) / det, 0, 0, 1};
  return warping(call, in, out, inverse, interpolationMode, paddingMode, fill);
}

DVPP_OPERATOR(WarpPerspective,
              (const aclTensor* self, const aclFloatArray* matrix, uint32_t interpolationMode, uint32_t paddingMode,
               const aclFloatArray* fill, aclTensor* result),
              (self, matrix, interpolationMode, paddingMode, fill, result)) {
  auto [in, out] = same_size_images(call, self, result, {10, 6, kSmall.max_width, kSmall.max_height});
  Matrix inverse;
  std::ranges::copy(call.floats(matrix, "matrix", 9), inverse.begin());
  return warping(call, in, out, inverse, interpolationMode, paddingMode, fill);
}

DVPP_OPERATOR(Rotate,
              (const aclTensor* self, float angle, uint32_t interpolationMode, bool expand, const aclIntArray* center,
               uint32_t paddingMode, const aclFloatArray* fill, aclTensor* result),
              (self, angle, interpolationMode, expand, center, paddingMode, fill, result)) {
  auto [in, out] = matching_images(call, self, result, kSmall);
  auto pivot = center ? call.ints(center, "center") : std::vector<int64_t>();
  require(pivot.empty() || pivot.size() == 2, "center must hold 2 values");
  require(std::isfinite(angle), "angle is not finite");
  double radians = std::fmod(double(angle), 360) * std::numbers::pi / 180;
  double cos = to_15_decimals(std::cos(radians)), sin = to_15_decimals(std::sin(radians));
  double w = in.width, h = in.height;
  if (expand)
    require_size(out, expanded_side(h, (std::abs(sin) * w + std::abs(cos) * h) / 2),
                 expanded_side(w, (std::abs(cos) * w + std::abs(sin) * h) / 2));
  else
    require_size(out, in.height, in.width);

  bool centred = expand || pivot.empty();
  double in_x = centred ? (w - 1) / 2 : pivot[0], in_y = centred ? (h - 1) / 2 : pivot[1];
  double out_x = in_x + (out.width - w) / 2, out_y = in_y + (out.height - h) / 2;
  Matrix inverse{cos, -sin, in_x - cos * out_x + sin * out_y, sin, cos, in_y - sin * out_x - cos * out_y, 0, 0, 1};
  return warping(call, in, out, inverse, interpolationMode, paddingMode, fill);
}
