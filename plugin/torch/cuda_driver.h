// The few calls of NVIDIA's driver that PyTorch's interface to any accelerator lacks. They are
// declared here, so that the extension builds without CUDA's headers.
#pragma once

namespace hcclx::pytorch {

// Null unless the runtime is on GPUs.
struct CudaDriver {
  int (*cuCtxGetCurrent)(void** context) = nullptr;
  int (*cuCtxSetCurrent)(void* context) = nullptr;
  int (*cuCtxGetDevice)(int* gpu) = nullptr;
  int (*cuDevicePrimaryCtxRetain)(void** context, int gpu) = nullptr;
  int (*cuCtxGetStreamPriorityRange)(int* lowest, int* highest) = nullptr;
  int (*cuStreamCreateWithPriority)(void** stream, unsigned flags, int priority) = nullptr;
  int (*cuThreadExchangeStreamCaptureMode)(int* mode) = nullptr;
};
inline CudaDriver cuda_driver;

// Gives the thread back the CUDA context that it has now, or none.
class ScopedRestoreContext {
 public:
  ScopedRestoreContext() {
    if (cuda_driver.cuCtxGetCurrent != nullptr) cuda_driver.cuCtxGetCurrent(&context_);
  }
  ~ScopedRestoreContext() {
    if (cuda_driver.cuCtxSetCurrent != nullptr) cuda_driver.cuCtxSetCurrent(context_);
  }
  ScopedRestoreContext(const ScopedRestoreContext&) = delete;
  ScopedRestoreContext& operator=(const ScopedRestoreContext&) = delete;

 private:
  void* context_ = nullptr;
};

// Lets this thread query and wait while any thread captures a graph. By default that would fail,
// and spoil the graph.
class ScopedRelaxedCapture {
 public:
  ScopedRelaxedCapture() { cuda_driver.cuThreadExchangeStreamCaptureMode(&mode_); }
  ~ScopedRelaxedCapture() { cuda_driver.cuThreadExchangeStreamCaptureMode(&mode_); }
  ScopedRelaxedCapture(const ScopedRelaxedCapture&) = delete;
  ScopedRelaxedCapture& operator=(const ScopedRelaxedCapture&) = delete;

 private:
  int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED
};

}  // namespace hcclx::pytorch
