#include "device/cuda/driver.h"

#include <dlfcn.h>

#include <mutex>

#include "base/fd.h"
#include "base/lifetime.h"

namespace hcclx::device::cuda {
namespace {

absl::Status Unusable(absl::string_view cause) {
  return AclError(ACL_ERROR_RT_NO_DEVICE, "HCCLX_DEVICE=cuda, but ", cause,
                  "; unset HCCLX_DEVICE to use host devices");
}

absl::Status Load(Driver& driver) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the text per thread.
  const auto missing = [] {
    return Unusable(absl::StrCat("there is no usable driver: ", dlerror()));
  };
  const StdioGuard guard;
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return missing();
// cuda.h turns a name into its current version, such as cuMemAlloc_v2, before it is quoted.
#define HCCLX_QUOTE(name) #name
#define HCCLX_FIND(name)                                                                    \
  driver.name = reinterpret_cast<decltype(driver.name)>(dlsym(library, HCCLX_QUOTE(name))); \
  if (driver.name == nullptr) return missing();
  HCCLX_CUDA_CALLS(HCCLX_FIND)
  const CUresult result = driver.cuInit(0);
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  if (result == CUDA_ERROR_NOT_INITIALIZED) {
    return Unusable("CUDA does not start, as happens in a fork of a process that has used it");
  }
  return Unusable(driver.Check(result, "start").message());
}

}  // namespace

absl::StatusOr<const Driver*> Driver::Open() {
  struct Loaded {
    std::once_flag once;
    absl::Status status;
    Driver driver;
  };
  auto& loaded = ProcessWide<Loaded>();
  std::call_once(loaded.once, [&] { loaded.status = Load(loaded.driver); });
  HCCLX_RETURN_IF_ERROR(loaded.status);
  return &loaded.driver;
}

void* Driver::SwapContext(void* context) const {
  CUcontext previous = nullptr;
  cuCtxGetCurrent(&previous);
  if (previous != context) cuCtxSetCurrent(static_cast<CUcontext>(context));
  return previous;
}

absl::Status Driver::Check(CUresult result, absl::string_view doing) const {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* text = nullptr;
  cuGetErrorString(result, &text);
  return AclError(result == CUDA_ERROR_OUT_OF_MEMORY ? ACL_ERROR_RT_MEMORY_ALLOCATION
                                                     : ACL_ERROR_RT_INTERNAL_ERROR,
                  "CUDA cannot ", doing, ": ", text == nullptr ? "error" : text, " (", result, ")");
}

}  // namespace hcclx::device::cuda
