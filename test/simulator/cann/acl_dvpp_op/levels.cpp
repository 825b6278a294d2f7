// Operators that map each level of a channel to another.
#include <map>

#include "dvpp.h"

using namespace dvpp;

namespace {

using Histogram = std::map<float, int64_t>;

std::vector<Histogram> histograms(const Image& image) {
  std::vector<Histogram> counts(image.channels);
  image.for_each([&](int c, int y, int x) {
    if (float level = image.at(c, y, x); !std::isnan(level)) ++counts[c][level];
  });
  return counts;
}

// The first level that is left after dropping `percent` of the pixels from one end.
template <class Iterator>
float level_after_cut(Iterator bin, Iterator end, float percent) {
  int64_t total = 0;
  for (Iterator each = bin; each != end; ++each) total += each->second;
  for (int64_t to_cut = total * double(percent) / 100; bin != end; ++bin)
    if ((to_cut -= bin->second) < 0) return bin->first;
  return 0;
}

std::array<float, 256> equalizing_table(const Histogram& histogram, int64_t pixels) {
  int64_t step = (pixels - histogram.rbegin()->second) / 255, darker = 0;
  std::array<float, 256> table{};
  for (auto [level, count] : histogram) {
    table[int(level)] = step ? (darker + step / 2) / step : level;
    darker += count;
  }
  return table;
}

}  // namespace

DVPP_OPERATOR(Invert, (const aclTensor* self, aclTensor* result), (self, result)) {
  auto [in, out] = same_size_images(call, self, result);
  return [=] { out.fill([&](int c, int y, int x) { return in.white() - in.at(c, y, x); }); };
}

DVPP_OPERATOR(Posterize, (const aclTensor* self, int32_t bits, aclTensor* result), (self, bits, result)) {
  auto [in, out] = same_size_images(call, self, result);
  require_uint8(in);
  require(bits >= 0 && bits <= 8, "bits must be in [0, 8], not ", bits);
  return [=] { out.fill([&](int c, int y, int x) { return int(in.at(c, y, x)) & (0xFF00 >> bits); }); };
}

DVPP_OPERATOR(Solarize, (const aclTensor* self, const aclFloatArray* threshold, aclTensor* result),
              (self, threshold, result)) {
  auto [in, out] = same_size_images(call, self, result);
  auto bounds = call.floats(threshold, "threshold", 2);
  require(0 <= bounds[0] && bounds[0] <= bounds[1] && bounds[1] <= in.white(),
          "threshold must be in order and in [0, ", in.white(), "]");
  for (float bound : bounds) require(in.is_float || bound == std::floor(bound), "threshold must be whole for uint8");
  float low = bounds[0], high = bounds[0] == bounds[1] ? in.white() : bounds[1];
  return [=] {
    out.fill([&](int c, int y, int x) {
      float level = in.at(c, y, x);
      return low <= level && level <= high ? in.white() - level : level;
    });
  };
}

DVPP_OPERATOR(AutoContrast,
              (const aclTensor* self, const aclFloatArray* cutoff, const aclIntArray* ignore, aclTensor* result),
              (self, cutoff, ignore, result)) {
  auto [in, out] = same_size_images(call, self, result);
  auto percents = cutoff ? call.floats(cutoff, "cutoff", 2) : std::vector<float>(2);
  auto ignored = ignore ? call.ints(ignore, "ignore") : std::vector<int64_t>();
  for (float percent : percents) require(percent >= 0 && percent < 50, "cutoff must be in [0, 50)");
  require(ignored.size() <= 256, "ignore holds more than 256 values");
  call.workspace_size = kWorkspaceSize;
  return [=] {
    std::vector<float> lows, highs;
    for (Histogram& histogram : histograms(in)) {
      for (int64_t level : ignored) histogram.erase(level);
      lows.push_back(level_after_cut(histogram.begin(), histogram.end(), percents[0]));
      highs.push_back(level_after_cut(histogram.rbegin(), histogram.rend(), percents[1]));
    }
    out.fill([&](int c, int y, int x) {
      if (highs[c] <= lows[c]) return in.at(c, y, x);
      float gain = 1 / (highs[c] - lows[c]) * in.white();
      float level = std::clamp((in.at(c, y, x) - lows[c]) * gain, 0.f, in.white());
      return in.is_float ? level : std::floor(level);
    });
  };
}

DVPP_OPERATOR(Equalize, (const aclTensor* self, aclTensor* result), (self, result)) {
  auto [in, out] = same_size_images(call, self, result);
  require_uint8(in);
  call.workspace_size = kWorkspaceSize;
  return [=] {
    std::vector<std::array<float, 256>> tables;
    for (const Histogram& each : histograms(in)) tables.push_back(equalizing_table(each, in.height * in.width));
    out.fill([&](int c, int y, int x) { return tables[c][int(in.at(c, y, x))]; });
  };
}
