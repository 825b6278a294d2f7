#include <cctype>

#include "dvpp.h"
#include "runtime/ledger.h"

namespace dvpp {
namespace {

bool is_initialised = false;

bool chip_has(const std::string& name) {
  std::string chip = sim::chip_name();
  if (chip.starts_with("Ascend950")) return name == "DecodeJpeg";
  return (chip.starts_with("Ascend910B") && std::isdigit(chip[10])) || chip.starts_with("Ascend910_93");
}

}  // namespace

void require_ready(const std::string& name) {
  if (!is_initialised) throw cann::Refusal{cann::kNotInitialised, "acldvppInit has not been called"};
  if (!sim::is_on("dvpp") || !chip_has(name))
    throw cann::Refusal{cann::kUnsupported, sim::text(sim::chip_name(), " has no DVPP operator ", name)};
}

extern "C" int32_t acldvppInit(const char* configPath) {
  return cann::entry_point(__func__, [&] {
    sim::enter_runtime();
    cann::require_context();
    require(!configPath, "configPath must be null");
    if (auto failure = sim::injected_failure("Init", sim::kPlanning))
      throw cann::Refusal{failure->status, failure->message};
    if (!sim::is_on("dvpp")) throw cann::Refusal{cann::kRuntimeFailure, "this virtual NPU has no DVPP"};
    if (is_initialised) throw cann::Refusal{cann::kAlreadyInitialised, "already initialised"};
    is_initialised = true;
  });
}

extern "C" int32_t acldvppFinalize() {
  return cann::entry_point(__func__, [] { is_initialised = false; });
}

}  // namespace dvpp
