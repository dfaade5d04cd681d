// NVIDIA's driver, opened at first use so that the library loads where there is none.
#pragma once

#include <cuda.h>

#include "base/status.h"

// clang-format off
#define HCCLX_CUDA_CALLS(X)                                                                       \
  X(cuInit) X(cuGetErrorString) X(cuDeviceGetCount) X(cuDeviceGet)                                \
  X(cuDevicePrimaryCtxRetain) X(cuCtxGetCurrent) X(cuCtxSetCurrent) X(cuCtxEnablePeerAccess)      \
  X(cuCtxGetStreamPriorityRange) X(cuStreamCreateWithPriority) X(cuStreamQuery)                   \
  X(cuModuleLoadData) X(cuModuleGetFunction) X(cuLaunchKernel) X(cuMemGetInfo) X(cuMemAlloc)      \
  X(cuMemFree) X(cuMemHostAlloc) X(cuMemFreeHost) X(cuMemcpyAsync) X(cuMemsetD8Async)             \
  X(cuPointerGetAttributes) X(cuIpcGetMemHandle) X(cuIpcOpenMemHandle) X(cuIpcCloseMemHandle)
// clang-format on

namespace hcclx::device::cuda {

struct Driver {
  // Fails with ACL_ERROR_RT_NO_DEVICE.
  static absl::StatusOr<const Driver*> Open();

  // `doing` completes "CUDA cannot ...".
  absl::Status Check(CUresult result, absl::string_view doing) const;

// NOLINTNEXTLINE(bugprone-macro-parentheses): a declaration.
#define HCCLX_DECLARE(name) decltype(&::name) name = nullptr;
  HCCLX_CUDA_CALLS(HCCLX_DECLARE)
#undef HCCLX_DECLARE
};

}  // namespace hcclx::device::cuda
