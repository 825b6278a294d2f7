// The other functions without which the real torch_npu does not load or start.
#include "acl.h"

namespace {

int32_t refuse(const char* name) {
  return acl::call(name, [&] {
    sim::violation(sim::text("not simulated: ", name));
    throw acl::Refusal{cann::kUnsupported, "the simulated device does not have this function"};
  });
}

}  // namespace

#define IGNORED(name) extern "C" int32_t name() { return acl::call(#name, [] {}); }
#define REFUSED(name) extern "C" int32_t name() { return refuse(#name); }

extern "C" void aclAppLog() {}

// Settings and clean-up that change nothing here.
IGNORED(aclFinalize) IGNORED(aclSetCompileopt) IGNORED(aclmdlFinalizeDump) IGNORED(aclmdlInitDump)
IGNORED(aclrtCtxSetSysParamOpt) IGNORED(aclrtDestroyStream) IGNORED(aclrtDestroyStreamForce)
IGNORED(aclrtDeviceEnablePeerAccess) IGNORED(aclrtGetLastError) IGNORED(aclrtPeekAtLastError)
IGNORED(aclrtResetDevice) IGNORED(aclrtResetEvent) IGNORED(aclrtSetDeviceSatMode) IGNORED(aclrtSetOpExecuteTimeOut)
IGNORED(aclrtSetOpWaitTimeout) IGNORED(aclrtSetStreamFailureMode) IGNORED(aclrtSetStreamOverflowSwitch)
IGNORED(aclrtSetSysParamOpt)

// The arguments of a compiled operator, which is then refused by its name.
IGNORED(aclCreateDataBuffer) IGNORED(aclCreateTensorDesc) IGNORED(aclDestroyDataBuffer)
IGNORED(aclDestroyTensorDesc) IGNORED(aclGetTensorDescDimV2) IGNORED(aclGetTensorDescFormat)
IGNORED(aclGetTensorDescNumDims) IGNORED(aclGetTensorDescType) IGNORED(aclSetTensorDescName)
IGNORED(aclSetTensorFormat) IGNORED(aclSetTensorPlaceMent) IGNORED(aclSetTensorShape) IGNORED(aclopCreateAttr)
IGNORED(aclopDestroyAttr) IGNORED(aclopSetAttrBool) IGNORED(aclopSetAttrDataType) IGNORED(aclopSetAttrFloat)
IGNORED(aclopSetAttrInt) IGNORED(aclopSetAttrListBool) IGNORED(aclopSetAttrListFloat) IGNORED(aclopSetAttrListInt)
IGNORED(aclopSetAttrListListInt) IGNORED(aclopSetAttrString)
extern "C" int32_t aclopCompileAndExecute(const char* name) { return refuse(name); }

// Profiling, and memory that is shared or mapped. A result would be wrong in silence.
REFUSED(MsprofGetHashId) REFUSED(MsprofReportApi) REFUSED(MsprofReportCompactInfo) REFUSED(MsprofSysCycleTime)
REFUSED(aclGetDeviceCapability) REFUSED(aclmdlSetDump) REFUSED(aclrtDeviceGetBareTgid)
REFUSED(aclrtEventElapsedTime) REFUSED(aclrtFreePhysical) REFUSED(aclrtMallocPhysical) REFUSED(aclrtMapMem)
REFUSED(aclrtMemExportToShareableHandle) REFUSED(aclrtMemImportFromShareableHandle)
REFUSED(aclrtMemSetPidToShareableHandle) REFUSED(aclrtMemset) REFUSED(aclrtProcessReport)
REFUSED(aclrtReleaseMemAddress) REFUSED(aclrtReserveMemAddress) REFUSED(aclrtUnmapMem) REFUSED(rtDevBinaryRegister)
REFUSED(rtFunctionRegister) REFUSED(rtKernelLaunch)
