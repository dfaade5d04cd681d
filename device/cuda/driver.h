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
  X(cuPointerGetAttributes) X(cuIpcGetMemHandle) X(cuIpcOpenMemHandle) X(cuIpcCloseMemHandle)   \
  X(cuDeviceGetAttribute) X(cuMemcpyPeerAsync) X(cuThreadExchangeStreamCaptureMode)
// clang-format on

namespace hcclx::device::cuda {

struct Driver {
  // Fails with ACL_ERROR_RT_NO_DEVICE.
  static absl::StatusOr<const Driver*> Open();

  // `doing` completes "CUDA cannot ...".
  absl::Status Check(CUresult result, absl::string_view doing) const;

  // Makes a context, or none, the thread's, and returns the one that was.
  void* SwapContext(void* context) const;

// NOLINTNEXTLINE(bugprone-macro-parentheses): a declaration.
#define HCCLX_DECLARE(name) decltype(&::name) name = nullptr;
  HCCLX_CUDA_CALLS(HCCLX_DECLARE)
#undef HCCLX_DECLARE
};

// Makes a context the thread's for a while. Meanwhile the thread may also query and allocate,
// which by default would fail, and spoil the graph, while any thread is capturing one.
class ScopedContext {
 public:
  ScopedContext(const Driver& driver, CUcontext context)
      : driver_(driver), previous_(driver.SwapContext(context)) {
    driver_.cuThreadExchangeStreamCaptureMode(&mode_);
  }
  ~ScopedContext() {
    driver_.cuThreadExchangeStreamCaptureMode(&mode_);
    driver_.SwapContext(previous_);
  }
  ScopedContext(const ScopedContext&) = delete;
  ScopedContext& operator=(const ScopedContext&) = delete;

 private:
  const Driver& driver_;
  void* const previous_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace hcclx::device::cuda
