// What the matrix unit keeps of a float32 factor, where the script has allowed HF32.
#pragma once

#include <bit>
#include <set>
#include <span>

#include "runtime/ledger.h"

namespace sim {

inline bool is_rounded_to_hf32(const std::string& op, const std::string& parameter) {
  static const std::set<std::string> kFactors{"mat1", "mat2", "batch1", "batch2"};
  bool is_factor = kFactors.contains(parameter) || (parameter == "self" && (op == "aten::mm" || op == "aten::bmm"));
  return is_factor && is_on("hf32");
}

// To 10 bits after the leading one, as TF32 has too.
inline void round_to_hf32(std::span<float> values) {
  for (float& value : values) value = std::bit_cast<float>((std::bit_cast<uint32_t>(value) + 0x1000) & ~0x1FFFu);
}

}  // namespace sim
