// As much of libcudart as PyTorch needs to allocate and copy CUDA tensors, on the simulated driver.
// Preloading the library puts these in the place of the real ones. PyTorch's kernels do not run.
#include <cuda_runtime_api.h>

#include <array>
#include <bit>
#include <cstdio>
#include <memory>

#include "test/device/cuda/simulator/context.h"
#include "test/device/cuda/simulator/memory.h"

namespace simulator = hcclx::simulator;

struct CUevent_st {
  CUstream stream = nullptr;
  std::shared_ptr<std::atomic<bool>> done;
};

namespace {

// The two interfaces number their errors alike.
cudaError_t ErrorOf(CUresult result) { return static_cast<cudaError_t>(result); }

// Like most calls, it gives a thread that has chosen no GPU a context on the first.
int BindGpu() {
  int gpu = 0;
  cudaGetDevice(&gpu);
  cudaSetDevice(gpu);
  return gpu;
}

CUstream OrDefault(cudaStream_t stream) {
  static std::mutex mutex;
  static std::array<CUstream, 8> defaults;
  const int gpu = BindGpu();
  if (stream != nullptr) return stream;
  const std::lock_guard lock(mutex);
  if (defaults.at(gpu) == nullptr) cuStreamCreateWithPriority(&defaults.at(gpu), 0, 0);
  return defaults.at(gpu);
}

}  // namespace

extern "C" {

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) { return ErrorOf(cuDriverGetVersion(version)); }

cudaError_t cudaGetDeviceCount(int* count) {
  const CUresult started = cuInit(0);
  return ErrorOf(started == CUDA_SUCCESS ? cuDeviceGetCount(count) : started);
}

cudaError_t cudaGetDevice(int* gpu) {
  *gpu = 0;
  cuCtxGetDevice(gpu);
  return cudaSuccess;
}

// From CUDA 12, this creates the GPU's context.
cudaError_t cudaSetDevice(int gpu) {
  CUcontext context = nullptr;
  cuInit(0);
  if (CUdevice device = 0; cuDeviceGet(&device, gpu) != CUDA_SUCCESS) return cudaErrorInvalidDevice;
  cuDevicePrimaryCtxRetain(&context, gpu);
  return ErrorOf(cuCtxSetCurrent(context));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  *properties = {};
  std::snprintf(properties->name, sizeof(properties->name), "simulated GPU");
  cuDeviceGetAttribute(&properties->major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu);
  cuDeviceGetAttribute(&properties->minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu);
  properties->totalGlobalMem = simulator::kGpuBytes;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  BindGpu();
  return ErrorOf(cuCtxSynchronize());
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return ErrorOf(cuThreadExchangeStreamCaptureMode(reinterpret_cast<CUstreamCaptureMode*>(mode)));
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  BindGpu();
  return ErrorOf(cuMemAlloc(reinterpret_cast<CUdeviceptr*>(memory), bytes));
}

cudaError_t cudaFree(void* memory) {
  cudaDeviceSynchronize();
  return memory == nullptr ? cudaSuccess : ErrorOf(cuMemFree(std::bit_cast<CUdeviceptr>(memory)));
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned flags) {
  BindGpu();
  return ErrorOf(cuMemHostAlloc(memory, bytes, flags));
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return ErrorOf(cuMemcpyAsync(std::bit_cast<CUdeviceptr>(to), std::bit_cast<CUdeviceptr>(from),
                               bytes, OrDefault(stream)));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  BindGpu();
  return ErrorOf(cuCtxGetStreamPriorityRange(lowest, highest));
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  BindGpu();
  return ErrorOf(cuStreamCreateWithPriority(stream, flags, priority));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return ErrorOf(cuStreamSynchronize(OrDefault(stream)));
}

// Tests capture on streams that PyTorch does not use.
cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

#if CUDA_VERSION >= 13000  // Its parameters changed.
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* /*id*/, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** /*nodes*/,
                                     const cudaGraphEdgeData** /*edges*/, size_t* /*count*/) {
  return cudaStreamIsCapturing(stream, status);
}
#endif

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  BindGpu();
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {OrDefault(stream), std::make_shared<std::atomic<bool>>(false)};
  event->stream->Add([done = event->done] { return *done = true; });
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (const CUresult result = simulator::CheckCaptureMode()) return ErrorOf(result);
  event->stream->Query();
  return *event->done ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  OrDefault(stream)->Add([awaited = *event] {
    if (!*awaited.done) awaited.stream->Run();
    return awaited.done->load();
  });
  return cudaSuccess;
}

}  // extern "C"
