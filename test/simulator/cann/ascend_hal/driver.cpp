// torch_npu counts devices through the driver where it can, which leaves the runtime unstarted.
#include "runtime/process.h"

extern "C" int drvGetDevNum(unsigned* count) {
  *count = sim::kDevices;
  return 0;
}
