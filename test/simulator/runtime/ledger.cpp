#include "runtime/ledger.h"

#include <map>
#include <utility>

#include "runtime/process.h"

namespace sim {
namespace {

struct Injection {
  std::string op;
  Phase phase;
  int calls_left;
  Failure failure;
};

bool on_unless_zero(const char* variable) {
  const char* value = std::getenv(variable);
  return !value || std::string(value) != "0";
}

auto& counts = immortal<std::map<std::string, int64_t>>();
auto& violations = immortal<std::string>();
auto& injections = immortal<std::map<int, Injection>>();
auto& switches = *new std::map<std::string, bool>{
    {"late", on_unless_zero("NPU_SIMULATOR_LATE")},
    {"dvpp", on_unless_zero("NPU_SIMULATOR_DVPP")},
    {"float64", on_unless_zero("NPU_SIMULATOR_FLOAT64")},
};

}  // namespace

void count(const std::string& group, const std::string& key, int64_t amount) {
  auto held = lock();
  counts[group + ' ' + key] += amount;
}

void count_transfer(const char* direction, size_t bytes, bool pinned) {
  count(direction, "copies");
  count(direction, "bytes", bytes);
  if (!pinned) return;
  count(direction, "pinned_copies");
  count(direction, "pinned_bytes", bytes);
}

void reset_counts() {
  auto held = lock();
  counts.clear();
}

std::string list_counts() {
  auto held = lock();
  std::string lines;
  for (auto& [name, amount] : counts) lines += text(name, ' ', amount, '\n');
  return lines;
}

void violation(const std::string& description) {
  auto held = lock();
  // A mistake inside a loop is reported once.
  if (violations.find(description + '\n') == std::string::npos) violations += description + '\n';
}

std::string take_violations() {
  auto held = lock();
  return std::exchange(violations, "");
}

bool is_on(const std::string& name) {
  auto held = lock();
  auto found = switches.find(name);
  return found != switches.end() && found->second;
}

void set_switch(const std::string& name, bool on) {
  auto held = lock();
  switches[name] = on;
}

int inject(const std::string& op, Phase phase, int nth, Failure failure) {
  auto held = lock();
  static int last_ticket = 0;
  injections[++last_ticket] = {op, phase, nth, std::move(failure)};
  return last_ticket;
}

void cancel_injection(int ticket) {
  auto held = lock();
  injections.erase(ticket);
}

std::optional<Failure> injected_failure(const std::string& op, Phase phase) {
  auto held = lock();
  std::optional<Failure> due;
  for (auto& [ticket, injection] : injections)
    if (injection.op == op && injection.phase == phase && --injection.calls_left == 0) due = injection.failure;
  return due;
}

}  // namespace sim
