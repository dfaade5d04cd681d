// A Gpu on the driver's primary context, which the CUDA runtime and PyTorch use too.
#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "base/backoff.h"
#include "base/fd.h"
#include "base/lifetime.h"
#include "base/log.h"
#include "device/cuda/driver.h"
#include "device/cuda/kernel.h"
#include "device/gpu.h"
#include "device/memory/free_space.h"
#include "device/memory/gpu_memory.h"

// kernel.cu, compiled for each architecture.
extern "C" const unsigned long long hcclx_kernel_image[];

namespace hcclx::device {
namespace cuda {
namespace {

// Memory that kernels cannot reach passes through the GPU in pieces of this size.
constexpr size_t kDetourBytes = 2 << 20;
constexpr size_t kMostBlocks = 1 << 16;
constexpr MemorySpace kScratch = MemorySpace::kScratch;

CUdeviceptr Address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(const Driver& driver) : driver_(driver) {}

  absl::Status Open(int ordinal, Duration timeout) {
    const StdioGuard guard;  // A context opens device files.
    ordinal_ = ordinal;
    patience_ = timeout;
    CUdevice device = 0;
    HCCLX_RETURN_IF_ERROR(Check(driver_.cuDeviceGet(&device, ordinal), "find the GPU"));
    HCCLX_RETURN_IF_ERROR(
        Check(driver_.cuDevicePrimaryCtxRetain(&context_, device), "create a context"));
    const ScopedContext current(driver_, context_);
    CUmodule module = nullptr;
    const CUresult loaded = driver_.cuModuleLoadData(&module, hcclx_kernel_image);
    if (loaded == CUDA_ERROR_UNSUPPORTED_PTX_VERSION) return DriverTooOld(device);
    HCCLX_RETURN_IF_ERROR(Check(loaded, "load the kernels"));
    for (int type = 0; type < kKernels; ++type) {
      const std::string kernel = absl::StrCat(kKernelPrefix, type);
      HCCLX_RETURN_IF_ERROR(Check(
          driver_.cuModuleGetFunction(&kernels_[type], module, kernel.c_str()), "find a kernel"));
    }
    return absl::OkStatus();
  }

  void* context() const override { return context_; }

  void* SwapContext(void* context) override { return driver_.SwapContext(context); }

  absl::StatusOr<MemoryInfo> GetMemoryInfo() override {
    const ScopedContext current(driver_, context_);
    MemoryInfo room{};
    HCCLX_RETURN_IF_ERROR(
        Check(driver_.cuMemGetInfo(&room.available, &room.total), "count memory"));
    return room;
  }

  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    if (to == from || bytes == 0) return absl::OkStatus();
    return OnQueue([&](Queue& queue) -> absl::Status {
      const CUdeviceptr target = Address(to), source = Address(from);
      const bool pooled = InPoolOfAnother(to) || InPoolOfAnother(from);
      if (std::max(target, source) - std::min(target, source) >= bytes && !pooled) {
        return Check(driver_.cuMemcpyAsync(target, source, bytes, queue.stream), "copy");
      }
      // CUDA has no memmove, and copies another GPU's pool only to or from a GPU. A destination
      // that overlaps the source's end goes back to front.
      HCCLX_ASSIGN_OR_RETURN(std::byte* const detour, Detour(queue, kDetourBytes, pooled));
      for (size_t done = 0; done < bytes; done += kDetourBytes) {
        const size_t piece = std::min(kDetourBytes, bytes - done);
        const size_t at = target > source ? bytes - done - piece : done;
        HCCLX_RETURN_IF_ERROR(StartCopy(queue, detour, static_cast<const char*>(from) + at, piece));
        HCCLX_RETURN_IF_ERROR(StartCopy(queue, static_cast<char*>(to) + at, detour, piece));
      }
      return absl::OkStatus();
    });
  }

  absl::Status Fill(void* to, uint8_t value, size_t bytes) override {
    return OnQueue([&](Queue& queue) -> absl::Status {
      const auto start = [&](void* memory, size_t length) {
        return Check(driver_.cuMemsetD8Async(Address(memory), value, length, queue.stream), "fill");
      };
      if (Inspect(to).type != CU_MEMORYTYPE_DEVICE) return HostDevice().Fill(to, value, bytes);
      if (KernelsReach(to)) return start(to, bytes);
      HCCLX_ASSIGN_OR_RETURN(std::byte* const detour, Detour(queue, kDetourBytes, /*on_gpu=*/true));
      HCCLX_RETURN_IF_ERROR(start(detour, kDetourBytes));
      for (size_t at = 0; at < bytes; at += kDetourBytes) {
        HCCLX_RETURN_IF_ERROR(StartCopy(queue, static_cast<char*>(to) + at, detour,
                                        std::min(kDetourBytes, bytes - at)));
      }
      return absl::OkStatus();
    });
  }

  absl::Status Reduce(const Reduction& reduction) override {
    if (reduction.count == 0) return absl::OkStatus();
    return OnQueue([&](Queue& queue) {
      queue.operands.assign(reduction.sources.begin(), reduction.sources.end());
      queue.operands.insert(queue.operands.end(), reduction.destinations.begin(),
                            reduction.destinations.end());
      const auto reaches = [&](const std::byte* operand) { return KernelsReach(operand); };
      return std::ranges::all_of(queue.operands, reaches)
                 ? StartKernel(queue, reduction, reduction.count)
                 : StartStaged(queue, reduction);
    });
  }

  bool IsDriverMemory(const void* data) override {
    const ScopedContext current(driver_, context_);
    return Inspect(data).type != 0;
  }

  absl::StatusOr<std::byte*> AllocateBlock(size_t bytes, bool pinned) override {
    const ScopedContext current(driver_, context_);
    void* host = nullptr;
    CUdeviceptr gpu_memory = 0;
    constexpr unsigned kForEveryGpu = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
    const CUresult result = pinned ? driver_.cuMemHostAlloc(&host, bytes, kForEveryGpu)
                                   : driver_.cuMemAlloc(&gpu_memory, bytes);
    HCCLX_RETURN_IF_ERROR(
        Check(result, absl::StrCat("allocate ", bytes, pinned ? " pinned bytes" : " bytes")));
    return pinned ? static_cast<std::byte*>(host) : std::bit_cast<std::byte*>(gpu_memory);
  }

  void FreeBlock(std::byte* allocation, bool pinned) override {
    if (stuck_) return;
    const ScopedContext current(driver_, context_);
    pinned ? driver_.cuMemFreeHost(allocation) : driver_.cuMemFree(Address(allocation));
  }

  absl::StatusOr<IpcHandle> Export(std::byte* allocation) override {
    const ScopedContext current(driver_, context_);
    CUipcMemHandle handle{};
    HCCLX_RETURN_IF_ERROR(
        Check(driver_.cuIpcGetMemHandle(&handle, Address(allocation)), "share memory"));
    return std::bit_cast<IpcHandle>(handle);
  }

  absl::StatusOr<std::byte*> Import(const IpcHandle& handle) override {
    const ScopedContext current(driver_, context_);
    CUdeviceptr address = 0;
    HCCLX_RETURN_IF_ERROR(
        Check(driver_.cuIpcOpenMemHandle(&address, std::bit_cast<CUipcMemHandle>(handle),
                                         CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
              "open a peer's memory"));
    return std::bit_cast<std::byte*>(address);
  }

  bool Close(std::byte* imported) override {
    if (stuck_) return false;
    const ScopedContext current(driver_, context_);
    return driver_.cuIpcCloseMemHandle(Address(imported)) == CUDA_SUCCESS;
  }

 private:
  // A CUDA stream and its working memory, in the hands of one thread at a time.
  struct Queue {
    CUstream stream = nullptr;
    std::vector<const std::byte*> operands;
    DeviceBuffer table;
    DeviceBuffer detour;  // Pinned, if the GPU was full.
    DeviceBuffer gpu_detour;
  };

  struct Memory {
    // Pools and virtual memory belong to no context, and peer access does not cover them.
    bool InPoolOfAnother(int gpu) const {
      return type == CU_MEMORYTYPE_DEVICE && context == nullptr && ordinal != gpu;
    }

    unsigned type = 0;  // Zero for memory that CUDA does not know.
    CUcontext context = nullptr;
    int ordinal = -1;
  };

  absl::Status Check(CUresult result, absl::string_view doing) const {
    if (result == CUDA_SUCCESS) return absl::OkStatus();
    return driver_.Check(result, absl::StrCat(doing, " on GPU ", ordinal_));
  }

  absl::Status DriverTooOld(CUdevice device) const {
    int major = 0, minor = 0;
    driver_.cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    driver_.cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    return AclError(ACL_ERROR_RT_NO_DEVICE, "this hcclx has no machine code for GPU ", ordinal_,
                    ", and the driver is too old to compile it; install a driver for CUDA ",
                    CUDA_VERSION / 1000, ".", CUDA_VERSION % 1000 / 10,
                    ", or rebuild with -DHCCLX_CUDA_CODE=sm_", major, minor);
  }

  // Lets `start` queue work, and waits for that even if it fails halfway.
  template <typename Start>
  absl::Status OnQueue(const Start& start) {
    if (stuck_) return Stuck();
    const ScopedContext current(driver_, context_);
    HCCLX_ASSIGN_OR_RETURN(Queue* const queue, TakeQueue());
    absl::Status status = start(*queue);
    HCCLX_RETURN_IF_ERROR(Await(*queue));  // A queue that failed is not used again.
    const std::lock_guard lock(mutex_);
    idle_.push_back(queue);
    return status;
  }

  absl::StatusOr<Queue*> TakeQueue() {
    const std::lock_guard lock(mutex_);
    if (!idle_.empty()) {
      Queue* queue = idle_.back();
      idle_.pop_back();
      return queue;
    }
    // Peers wait for our work, so it goes ahead of the program's own.
    int lowest = 0, highest = 0;
    driver_.cuCtxGetStreamPriorityRange(&lowest, &highest);
    CUstream stream = nullptr;
    HCCLX_RETURN_IF_ERROR(
        Check(driver_.cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, highest),
              "create a stream"));
    queues_.emplace_back(std::make_unique<Queue>())->stream = stream;
    return queues_.back().get();
  }

  absl::Status Await(const Queue& queue) {
    const Deadline deadline = After(patience_);
    for (Backoff backoff;; backoff.Pause()) {
      const bool last_look = Clock::now() >= deadline;
      const CUresult result = driver_.cuStreamQuery(queue.stream);
      if (result != CUDA_ERROR_NOT_READY) return Check(result, "finish a copy or a reduction");
      if (last_look) break;
    }
    stuck_ = true;
    StopReusingGpuMemory();
    return Stuck();
  }

  absl::Status Stuck() const {
    return Error(HCCL_E_TIMEOUT, "GPU ", ordinal_, " did not run a copy or a reduction within ",
                 "HCCL_EXEC_TIMEOUT, and may still write to its buffers; end this process, and ",
                 "look for a kernel that never ends");
  }

  bool InPoolOfAnother(const void* pointer) const {
    return Inspect(pointer).InPoolOfAnother(ordinal_);
  }

  absl::StatusOr<std::byte*> Detour(Queue& queue, size_t bytes, bool on_gpu) {
    DeviceBuffer& buffer = on_gpu ? queue.gpu_detour : queue.detour;
    HCCLX_RETURN_IF_ERROR(buffer.Fit(*this, bytes, on_gpu ? MemorySpace::kDevice : kScratch));
    return buffer.data();
  }

  absl::Status StartCopy(const Queue& queue, void* to, const void* from, size_t bytes) const {
    const Memory target = Inspect(to), source = Inspect(from);
    if (!target.InPoolOfAnother(ordinal_) && !source.InPoolOfAnother(ordinal_)) {
      return Check(driver_.cuMemcpyAsync(Address(to), Address(from), bytes, queue.stream), "copy");
    }
    HCCLX_ASSIGN_OR_RETURN(const Device* to_gpu, OpenGpu(target.ordinal, patience_));
    HCCLX_ASSIGN_OR_RETURN(const Device* from_gpu, OpenGpu(source.ordinal, patience_));
    return Check(driver_.cuMemcpyPeerAsync(
                     Address(to), static_cast<CUcontext>(to_gpu->context()), Address(from),
                     static_cast<CUcontext>(from_gpu->context()), bytes, queue.stream),
                 "copy another GPU's memory");
  }

  absl::Status StartKernel(Queue& queue, const Reduction& reduction, size_t count) {
    const std::span<const std::byte* const> operands = queue.operands;
    ReduceArguments arguments = {
        .sources = static_cast<uint32_t>(reduction.sources.size()),
        .destinations = static_cast<uint32_t>(reduction.destinations.size()),
        .count = count,
        .op = reduction.op,
        .aligned = std::ranges::all_of(
            operands, [](const void* operand) { return Address(operand) % kVectorBytes == 0; })};
    if (operands.size() <= ReduceArguments::kListed) {
      std::ranges::copy(operands, arguments.listed);
    } else {
      HCCLX_RETURN_IF_ERROR(queue.table.Fit(*this, operands.size_bytes(), kScratch));
      HCCLX_RETURN_IF_ERROR(StartCopy(queue, queue.table.data(),
                                      static_cast<const void*>(operands.data()),
                                      operands.size_bytes()));
      arguments.table = reinterpret_cast<const std::byte* const*>(queue.table.data());
    }
    constexpr size_t kRowBytes = kVectorBytes * kVectorsPerThread * kThreadsPerBlock;
    // Extra blocks share the elements that fill no row.
    const size_t extra = std::min(count, kRowBytes) / kThreadsPerBlock + 1;
    const size_t blocks =
        std::min(count * reduction.element_bytes / kRowBytes + extra, kMostBlocks);
    void* parameters[] = {&arguments};
    return Check(driver_.cuLaunchKernel(kernels_[reduction.type], blocks, 1, 1, kThreadsPerBlock, 1,
                                        1, 0, queue.stream, parameters, nullptr),
                 "launch a reduction");
  }

  // Operands that kernels cannot reach each get a stand-in on the GPU.
  absl::Status StartStaged(Queue& queue, const Reduction& reduction) {
    if (!logged_staging_.exchange(true))
      Log(LogLevel::kDebug, "GPU ", ordinal_, " stages operands that its kernels cannot reach");
    const std::vector<const std::byte*> operands = queue.operands;
    std::vector<size_t> far;
    for (size_t index = 0; index < operands.size(); ++index) {
      if (!KernelsReach(operands[index])) far.push_back(index);
    }
    const size_t size = reduction.element_bytes, bytes = reduction.count * size;
    const size_t stride = std::min(kDetourBytes, RoundUp(bytes, kVectorBytes));
    const bool pooled =
        std::ranges::any_of(far, [&](size_t index) { return InPoolOfAnother(operands[index]); });
    HCCLX_ASSIGN_OR_RETURN(std::byte* const detour, Detour(queue, far.size() * stride, pooled));
    for (size_t at = 0; at < bytes; at += stride) {
      const size_t piece = std::min(stride, bytes - at);
      const auto copy = [&](bool sources) -> absl::Status {
        for (size_t slot = 0; slot < far.size(); ++slot) {
          if ((far[slot] < reduction.sources.size()) != sources) continue;
          std::byte* stand_in = detour + slot * stride;
          std::byte* real = const_cast<std::byte*>(operands[far[slot]]) + at;
          HCCLX_RETURN_IF_ERROR(sources ? StartCopy(queue, stand_in, real, piece)
                                        : StartCopy(queue, real, stand_in, piece));
        }
        return absl::OkStatus();
      };
      std::ranges::transform(operands, queue.operands.begin(),
                             [&](auto* data) { return data + at; });
      for (size_t slot = 0; slot < far.size(); ++slot) {
        queue.operands[far[slot]] = detour + slot * stride;
      }
      HCCLX_RETURN_IF_ERROR(copy(/*sources=*/true));
      HCCLX_RETURN_IF_ERROR(StartKernel(queue, reduction, piece / size));
      HCCLX_RETURN_IF_ERROR(copy(/*sources=*/false));
      // The driver may read the table of operands as late as this.
      if (operands.size() > ReduceArguments::kListed) HCCLX_RETURN_IF_ERROR(Await(queue));
    }
    return absl::OkStatus();
  }

  Memory Inspect(const void* pointer) const {
    Memory memory;
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_CONTEXT,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    void* values[] = {&memory.type, static_cast<void*>(&memory.context), &memory.ordinal};
    const CUresult result =
        driver_.cuPointerGetAttributes(std::size(names), names, values, Address(pointer));
    return result == CUDA_SUCCESS ? memory : Memory();
  }

  // Apart from Inspect, because asking this about memory that is out of reach is an error.
  bool IsMappedAsItIs(const void* pinned) const {
    CUpointer_attribute name = CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
    CUdeviceptr mapped = 0;
    void* value = &mapped;
    driver_.cuPointerGetAttributes(1, &name, &value, Address(pinned));
    return mapped == Address(pinned);
  }

  // A wrong "no" costs only a detour, but a wrong "yes" would be a fault that ends the context.
  bool KernelsReach(const void* pointer) {
    const Memory memory = Inspect(pointer);
    if (memory.type == CU_MEMORYTYPE_HOST) return IsMappedAsItIs(pointer);
    if (memory.type != CU_MEMORYTYPE_DEVICE) return false;
    if (memory.context == nullptr) return !memory.InPoolOfAnother(ordinal_);
    if (memory.context == context_) return true;
    const std::lock_guard lock(mutex_);
    const auto [peer, unknown] = peers_.try_emplace(memory.context);
    if (unknown) {
      const CUresult result = driver_.cuCtxEnablePeerAccess(memory.context, 0);
      peer->second = result == CUDA_SUCCESS || result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
      if (!peer->second)
        Log(LogLevel::kDebug, "GPU ", ordinal_, " has no peer access to GPU ", memory.ordinal);
    }
    return peer->second;
  }

  const Driver& driver_;
  int ordinal_ = 0;
  Duration patience_{};
  // Work that timed out may yet run. So no more is started, and no memory is unmapped under it.
  std::atomic<bool> stuck_{false};
  CUcontext context_ = nullptr;
  std::array<CUfunction, kKernels> kernels_{};

  std::mutex mutex_;
  std::vector<std::unique_ptr<Queue>> queues_;
  std::vector<Queue*> idle_;
  std::atomic<bool> logged_staging_ = false;
  std::map<CUcontext, bool> peers_;  // Whether our kernels reach its memory.
};

struct OpenGpus {
  std::mutex mutex;
  std::map<int, std::unique_ptr<CudaGpu>> by_ordinal;
};

}  // namespace
}  // namespace cuda

absl::StatusOr<int> GpuCount() {
  HCCLX_ASSIGN_OR_RETURN(const cuda::Driver* driver, cuda::Driver::Open());
  int count = 0;
  HCCLX_RETURN_IF_ERROR(driver->Check(driver->cuDeviceGetCount(&count), "count the GPUs"));
  if (count > 0) return count;
  return AclError(ACL_ERROR_RT_NO_DEVICE,
                  "HCCLX_DEVICE=cuda, but no GPU is visible; check CUDA_VISIBLE_DEVICES");
}

absl::StatusOr<Device*> OpenGpu(int ordinal, Duration timeout) {
  HCCLX_ASSIGN_OR_RETURN(const cuda::Driver* driver, cuda::Driver::Open());
  auto& gpus = ProcessWide<cuda::OpenGpus>();
  const std::lock_guard lock(gpus.mutex);
  if (!gpus.by_ordinal.contains(ordinal)) {
    auto gpu = std::make_unique<cuda::CudaGpu>(*driver);
    HCCLX_RETURN_IF_ERROR(gpu->Open(ordinal, timeout));
    gpus.by_ordinal[ordinal] = std::move(gpu);
  }
  return gpus.by_ordinal[ordinal].get();
}

}  // namespace hcclx::device
