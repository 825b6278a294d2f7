#include "dvpp.h"

using namespace dvpp;

namespace {

std::vector<float> gaussian(int64_t size, float sigma) {
  require(size == 1 || size == 3 || size == 5, "kernelSize must be 1, 3 or 5, not ", size);
  require(sigma > 0, "sigma must be positive");
  std::vector<float> weights;
  float sum = 0;
  for (int i = -size / 2; i <= size / 2; ++i) sum += weights.emplace_back(std::exp(-0.5 * i * i / sigma / sigma));
  for (float& weight : weights) weight /= sum;
  return weights;
}

}  // namespace

DVPP_OPERATOR(GaussianBlur,
              (const aclTensor* self, const aclIntArray* kernelSize, const aclFloatArray* sigma, uint32_t paddingMode,
               aclTensor* result),
              (self, kernelSize, sigma, paddingMode, result)) {
  auto [in, out] = same_size_images(call, self, result);
  auto sizes = call.ints(kernelSize, "kernelSize", 2);
  auto sigmas = call.floats(sigma, "sigma", 2);
  require(paddingMode == kConstant || paddingMode == kReflect, "paddingMode must be 0 or 2, not ", paddingMode);
  auto across = gaussian(sizes[0], sigmas[0]), down = gaussian(sizes[1], sigmas[1]);
  int width = sizes[0], height = sizes[1];
  call.workspace_size = kWorkspaceSize;
  return [=] {
    out.fill([&](int c, int y, int x) {
      float sum = 0;
      for (int i = 0; i < height; ++i)
        for (int j = 0; j < width; ++j)
          sum += down[i] * across[j] * padded_at(in, c, y + i - height / 2, x + j - width / 2, paddingMode, 0);
      return sum;
    });
  };
}
