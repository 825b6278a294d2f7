#include <utility>

#include "runtime/process.h"

extern "C" const char* aclrtGetSocName() { return sim::chip_name(); }

// Reading the text clears it, and no text is a null pointer.
extern "C" const char* aclGetRecentErrMsg() {
  thread_local std::string handed_out;
  handed_out = std::exchange(sim::recent_error(), "");
  return handed_out.empty() ? nullptr : handed_out.c_str();
}
