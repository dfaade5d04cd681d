#include "plugin/torch/runtime.h"

#include <c10/util/Exception.h>
#include <dlfcn.h>
#include <strings.h>

#include <algorithm>
#include <cstdlib>

#include "plugin/torch/cuda_driver.h"

namespace hcclx::pytorch {
namespace {

int32_t device = 0;

[[noreturn]] void Raise(int code, bool out_of_memory) {
  const char* text = api.aclGetRecentErrMsg();
  std::string message = text ? text : "error " + std::to_string(code);
  // PyTorch's users know neither the C function that the text starts with, nor the variable that
  // their group's timeout overrides.
  if (const size_t end = message.find(": "); end < message.find(' ')) message.erase(0, end + 2);
  constexpr std::string_view kVariable = "HCCL_EXEC_TIMEOUT";
  if (const size_t start = message.find(kVariable); start != std::string::npos) {
    message.replace(start, kVariable.size(), "the timeout of the process group");
  }
  if (out_of_memory) C10_THROW_ERROR(OutOfMemoryError, "hcclx: " + message);
  Fail(message);
}

void* OrFail(void* loaded) {
  if (loaded == nullptr) Fail(std::string("cannot load the runtime: ") + dlerror());
  return loaded;
}

}  // namespace

Clock::time_point DeadlineAfter(Milliseconds limit) {
  const bool limited = limit > Milliseconds::zero() && limit < std::chrono::years(100);
  return limited ? Clock::now() + limit : kNever;
}

Milliseconds TimeUntil(Clock::time_point deadline) {
  if (deadline == kNever) return Milliseconds::zero();
  return std::max(std::chrono::ceil<Milliseconds>(deadline - Clock::now()), Milliseconds(1));
}

void OpenRuntime(const std::string& path) {
  void* library = OrFail(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL));
#define HCCLX_FIND(name) \
  api.name = reinterpret_cast<decltype(api.name)>(OrFail(dlsym(library, #name)));
  HCCLX_TORCH_CALLS(HCCLX_FIND)
#undef HCCLX_FIND
}

void LoadRuntime(const std::string& path, uint32_t local_rank) {
  OpenRuntime(path);
  uint32_t count = 0;
  CheckAcl(api.aclrtGetDeviceCount(&count));
  if (count == 0) Fail("no device is visible; check ASCEND_RT_VISIBLE_DEVICES");
  device = static_cast<int32_t>(local_rank % count);
  const char* kind = std::getenv("HCCLX_DEVICE");
  if (kind == nullptr || strcasestr(kind, "cuda") == nullptr) return;
  void* driver = OrFail(dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL));
#define HCCLX_FIND(name) \
  cuda_driver.name = reinterpret_cast<decltype(cuda_driver.name)>(OrFail(dlsym(driver, #name)))
  HCCLX_FIND(cuCtxGetCurrent);
  HCCLX_FIND(cuCtxSetCurrent);
  HCCLX_FIND(cuCtxGetDevice);
  HCCLX_FIND(cuDevicePrimaryCtxRetain);
  HCCLX_FIND(cuCtxGetStreamPriorityRange);
  HCCLX_FIND(cuStreamCreateWithPriority);
  HCCLX_FIND(cuThreadExchangeStreamCaptureMode);
#undef HCCLX_FIND
}

bool UsesGpu() { return cuda_driver.cuCtxSetCurrent != nullptr; }

int RuntimeGpu() {
  static const int gpu = [] {
    int found = -1;
    if (!UsesGpu()) return found;
    const ScopedRestoreContext restore;
    CheckAcl(api.aclrtSetDevice(device));
    cuda_driver.cuCtxGetDevice(&found);
    return found;
  }();
  return gpu;
}

void BindThread() {
  int32_t current = -1;
  if (api.aclrtGetDevice(&current) == ACL_SUCCESS && current == device) return;
  api.aclGetRecentErrMsg();  // An unbound thread is no error: forget the text.
  const ScopedRestoreContext restore;
  CheckAcl(api.aclrtSetDevice(device));
}

void Fail(const std::string& message) { C10_THROW_ERROR(DistBackendError, "hcclx: " + message); }

void Check(HcclResult result) {
  if (result != HCCL_SUCCESS) Raise(result, result == HCCL_E_OOM);
}

void CheckAcl(aclError result) {
  if (result != ACL_SUCCESS) Raise(result, result == ACL_ERROR_RT_MEMORY_ALLOCATION);
}

void CheckAsyncError(HcclComm comm) {
  HcclResult error = HCCL_SUCCESS;
  Check(api.HcclGetCommAsyncError(comm, &error));
  Check(error);
}

void Warn(const std::string& message, const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error& caught) {
    TORCH_WARN(message, ": ", caught.what_without_backtrace());
  } catch (const std::exception& caught) {
    TORCH_WARN(message, ": ", caught.what());
  }
}

}  // namespace hcclx::pytorch
