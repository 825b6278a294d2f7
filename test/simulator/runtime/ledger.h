// What tests read (counts, violations) and what they set (switches, injected failures).
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace sim {

void count(const std::string& group, const std::string& key, int64_t amount = 1);
void count_transfer(const char* direction, size_t bytes, bool pinned);
void reset_counts();
// One "group key amount" line per count.
std::string list_counts();

void violation(const std::string& description);
// One per line.
std::string take_violations();

// Switches: "late", "dvpp", "float64", and "deny NAME" for a namespace or an operator.
bool is_on(const std::string& name);
void set_switch(const std::string& name, bool on);

enum Phase { kPlanning = 1, kLaunching = 2, kOnDevice = 3, kInTaskQueue = 4 };

struct Failure {
  int32_t status;
  std::string message;
};

int inject(const std::string& op, Phase phase, int nth, Failure failure);
void cancel_injection(int ticket);
// Counts one call, and gives the failure that is due at it.
std::optional<Failure> injected_failure(const std::string& op, Phase phase);

}  // namespace sim
