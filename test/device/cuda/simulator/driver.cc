// A libcuda.so.1 without a GPU, as strict as the documentation of CUDA allows: work runs only when
// it is asked for a second time, calls need a context, and kernels reach only what they may.
//
//   SIMULATED_GPUS=N        GPUs, each with 8 GiB (default 2)
//   SIMULATED_NO_PEERS=1    no GPU reaches another's memory
//   SIMULATED_FAULT=1       kernels fault
//   SIMULATED_OLD_DRIVER=1  the driver is older than nvcc, and the GPU has no machine code
//   CUDA_VISIBLE_DEVICES=N  only that GPU exists for the process, as in a Slurm task's cgroup
#include <cuda.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "test/device/cuda/simulator/context.h"
#include "test/device/cuda/simulator/kernels.h"
#include "test/device/cuda/simulator/memory.h"

using hcclx::device::cuda::ReduceArguments;
using hcclx::simulator::Allocation;
using hcclx::simulator::CheckCaptureMode;
using hcclx::simulator::Find;
using hcclx::simulator::kGpuBytes;
namespace simulator = hcclx::simulator;

struct CUfunc_st {};

namespace {

constexpr size_t kElementBytes[] = {1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2};

std::atomic<pid_t> initialiser{0};
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): threads use them during exit.
auto& contexts = *new std::array<CUctx_st, 8>;
std::array<CUfunc_st, hcclx::device::cuda::kKernels> functions;
thread_local CUctx_st* current = nullptr;
// One capture at a time, in the global mode.
std::atomic<CUstreamCaptureStatus> capture{CU_STREAM_CAPTURE_STATUS_NONE};
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

int Setting(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoi(text);
}

int OnlyVisibleGpu() { return Setting("CUDA_VISIBLE_DEVICES", -1); }

int GpuCount() { return OnlyVisibleGpu() < 0 ? Setting("SIMULATED_GPUS", 2) : 1; }

std::vector<CUstream> StreamsOf(CUctx_st& context) {
  const std::lock_guard lock(context.mutex);
  return context.streams;
}

int Ordinal(const CUctx_st* context) { return static_cast<int>(context - contexts.data()); }

CUresult Ready(const CUstream_st* stream = nullptr) {
  if (initialiser != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  if (current == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if (stream != nullptr && stream->context != current) return CUDA_ERROR_INVALID_HANDLE;
  return current->faulted ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

#define NEED(check) \
  if (const CUresult result = (check); result != CUDA_SUCCESS) return result

std::byte* ContentsOf(CUdeviceptr address, size_t bytes) {
  const std::optional<Allocation> found = Find(address, bytes);
  return found ? found->At(address) : std::bit_cast<std::byte*>(address);
}

// Peer access does not cover a pool's memory, and neither does a copy that names no context.
bool InAnotherGpusPool(const CUctx_st& context, CUdeviceptr address) {
  const std::optional<Allocation> found = Find(address);
  return found && found->kind == Allocation::Kind::kPool && found->ordinal != Ordinal(&context);
}

CUresult StartCopy(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  NEED(Ready(stream));
  if (std::max(to, from) - std::min(to, from) < bytes) simulator::Undefined("a copy overlaps");
  stream->Add([=] {
    std::memcpy(ContentsOf(to, bytes), ContentsOf(from, bytes), bytes);
    return true;
  });
  return CUDA_SUCCESS;
}

CUresult AllocateOnGpu(CUdeviceptr* address, size_t bytes, Allocation::Kind kind) {
  NEED(Ready());
  NEED(CheckCaptureMode());
  if (bytes > kGpuBytes - simulator::BytesInUse(Ordinal(current))) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = simulator::Allocate(Ordinal(current), bytes, kind);
  return CUDA_SUCCESS;
}

// Null if a kernel would fault.
const std::byte* AsKernelSees(const CUctx_st& context, const void* pointer, size_t bytes) {
  const auto address = std::bit_cast<CUdeviceptr>(pointer);
  const std::optional<Allocation> found = Find(address, bytes);
  const bool reached =
      found && (found->kind == Allocation::Kind::kPinned || found->ordinal == Ordinal(&context) ||
                (context.peers >> found->ordinal & 1) != 0);
  return reached && !InAnotherGpusPool(context, address) ? found->At(address) : nullptr;
}

bool Launch(const CUctx_st& context, int type, unsigned blocks, unsigned threads,
            ReduceArguments arguments) {
  const size_t count = arguments.sources + arguments.destinations;
  const void* listed = static_cast<const void*>(arguments.listed);
  if (arguments.table != nullptr) {
    listed =
        AsKernelSees(context, static_cast<const void*>(arguments.table), count * sizeof(void*));
  }
  if (listed == nullptr || Setting("SIMULATED_FAULT", 0) != 0) return false;
  std::vector<const std::byte*> operands(count);
  std::memcpy(static_cast<void*>(operands.data()), listed, count * sizeof(void*));
  const size_t alignment =
      arguments.aligned ? hcclx::device::cuda::kVectorBytes : kElementBytes[type];
  for (const std::byte*& operand : operands) {
    if (std::bit_cast<CUdeviceptr>(operand) % alignment != 0) return false;
    operand = AsKernelSees(context, operand, arguments.count * kElementBytes[type]);
    if (operand == nullptr) return false;
  }
  if (arguments.table == nullptr) {
    std::ranges::copy(operands, arguments.listed);
  } else {
    arguments.table = operands.data();
  }
  simulator::RunKernel(type, blocks, threads, arguments);
  return true;
}

}  // namespace

CUresult hcclx::simulator::CheckCaptureMode() {
  if (capture == CU_STREAM_CAPTURE_STATUS_NONE || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) {
    return CUDA_SUCCESS;
  }
  capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

extern "C" {

void SimulatedHoldGpu(int ordinal, bool held) { contexts.at(ordinal).held = held; }

void SimulatedHoldStream(CUstream stream, bool held) { stream->held = held; }

bool SimulatedGpuHasWork(int ordinal) {
  return std::ranges::any_of(StreamsOf(contexts.at(ordinal)), [](CUstream stream) {
    const std::lock_guard lock(stream->mutex);
    return !stream->work.empty();
  });
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned /*flags*/) {
  if (pid_t first = 0; !initialiser.compare_exchange_strong(first, getpid()) && first != getpid()) {
    return CUDA_ERROR_NOT_INITIALIZED;
  }
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible != nullptr && *visible == '\0' ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  *text = "simulated error";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = GpuCount();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal < GpuCount() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = contexts.at(device).active ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &contexts.at(device);
  (*context)->active = true;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  NEED(Ready());
  *device = Ordinal(current);
  return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned /*flags*/) {
  NEED(Ready());
  if (Setting("SIMULATED_NO_PEERS", 0) != 0) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  const uint32_t bit = 1U << Ordinal(peer);
  return (current->peers.fetch_or(bit) & bit) == 0 ? CUDA_SUCCESS
                                                   : CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
}

CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -1;
  return Ready();
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned /*flags*/, int /*priority*/) {
  NEED(Ready());
  const std::lock_guard lock(current->mutex);
  *stream = current->streams.emplace_back(new CUstream_st{current});
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  NEED(Ready(stream));
  NEED(CheckCaptureMode());
  return stream->Query() ? Ready() : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
  NEED(CheckCaptureMode());
  for (int tries = 0; !stream->Run(); ++tries) {
    if (tries == 30'000) simulator::Undefined("a wait for a stream that is held never ends");
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return Ready();
}

CUresult cuCtxSynchronize() {
  NEED(Ready());
  for (CUstream stream : StreamsOf(*current)) NEED(cuStreamSynchronize(stream));
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
  return Ready(stream);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* /*graph*/) {
  return capture.exchange(CU_STREAM_CAPTURE_STATUS_NONE) == CU_STREAM_CAPTURE_STATUS_ACTIVE
             ? Ready(stream)
             : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuModuleLoadData(CUmodule* /*module*/, const void* image) {
  constexpr uint32_t kFatBinary = 0xba55ed50;
  if (Setting("SIMULATED_OLD_DRIVER", 0) != 0) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  return std::memcmp(image, &kFatBinary, 4) == 0 ? Ready() : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule /*module*/, const char* name) {
  *function = &functions.at(std::stoi(name + std::strlen(hcclx::device::cuda::kKernelPrefix)));
  return Ready();
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned /*y*/, unsigned /*z*/,
                        unsigned threads, unsigned /*y*/, unsigned /*z*/, unsigned /*shared*/,
                        CUstream stream, void** parameters, void** /*extra*/) {
  NEED(Ready(stream));
  if (blocks == 0 || threads == 0 || threads > 1024) return CUDA_ERROR_INVALID_VALUE;
  stream->Add([=, arguments = *static_cast<ReduceArguments*>(parameters[0])] {
    const auto type = static_cast<int>(function - functions.data());
    if (!Launch(*stream->context, type, blocks, threads, arguments))
      stream->context->faulted = true;
    return true;
  });
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* available, size_t* total) {
  NEED(Ready());
  *total = kGpuBytes;
  *available = kGpuBytes - simulator::BytesInUse(Ordinal(current));
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return AllocateOnGpu(address, bytes, Allocation::Kind::kDevice);
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream /*stream*/) {
  return AllocateOnGpu(address, bytes, Allocation::Kind::kPool);
}

CUresult cuMemFree(CUdeviceptr address) {
  NEED(Ready());
  NEED(CheckCaptureMode());
  return simulator::Release(address, Allocation::Kind::kDevice);
}

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  NEED(Ready());
  NEED(CheckCaptureMode());
  if (bytes > kGpuBytes) return CUDA_ERROR_OUT_OF_MEMORY;
  *memory =
      std::bit_cast<void*>(simulator::Allocate(Ordinal(current), bytes, Allocation::Kind::kPinned));
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* memory) {
  NEED(Ready());
  NEED(CheckCaptureMode());
  return simulator::Release(std::bit_cast<CUdeviceptr>(memory), Allocation::Kind::kPinned);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  if (InAnotherGpusPool(*stream->context, to) || InAnotherGpusPool(*stream->context, from)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return StartCopy(to, from, bytes, stream);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t bytes, CUstream stream) {
  for (const auto& [address, context] :
       {std::pair(to, to_context), std::pair(from, from_context)}) {
    const std::optional<Allocation> found = Find(address);
    if (!found || found->kind == Allocation::Kind::kPinned) return CUDA_ERROR_INVALID_VALUE;
    if (context != &contexts.at(found->ordinal)) return CUDA_ERROR_INVALID_CONTEXT;
  }
  return StartCopy(to, from, bytes, stream);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  NEED(Ready(stream));
  if (AsKernelSees(*current, std::bit_cast<void*>(to), bytes) == nullptr) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  stream->Add([=] {
    std::memset(ContentsOf(to, bytes), value, bytes);
    return true;
  });
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* names, void** values,
                                CUdeviceptr address) {
  NEED(Ready());
  const std::optional<Allocation> found = Find(address);
  for (unsigned i = 0; found && i < count; ++i) {
    if (names[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
      const bool pinned = found->kind == Allocation::Kind::kPinned;
      *static_cast<unsigned*>(values[i]) = pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    } else if (names[i] == CU_POINTER_ATTRIBUTE_CONTEXT) {
      const bool pool = found->kind == Allocation::Kind::kPool;
      *static_cast<CUcontext*>(values[i]) = pool ? nullptr : &contexts.at(found->ordinal);
    } else if (names[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
      *static_cast<int*>(values[i]) = found->ordinal;
    } else if (names[i] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
      if (AsKernelSees(*current, std::bit_cast<void*>(address), 0) == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
      }
      *static_cast<CUdeviceptr*>(values[i]) = address;
    } else {
      return CUDA_ERROR_NOT_SUPPORTED;
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  NEED(Ready());
  return simulator::Export(address, OnlyVisibleGpu(), *handle);
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned /*flags*/) {
  NEED(Ready());
  return simulator::Import(Ordinal(current), OnlyVisibleGpu(), handle,
                           Setting("SIMULATED_NO_PEERS", 0) == 0, *address);
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  NEED(Ready());
  return simulator::Release(address, Allocation::Kind::kImported);
}

}  // extern "C"
