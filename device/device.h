// What holds a rank's buffers and does its copies and sums: the host, or a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "base/clock.h"
#include "base/copy.h"
#include "base/status.h"
#include "device/host/reduce.h"

namespace hcclx::device {

enum class MemorySpace : uint8_t {
  kDevice,   // Peers on this host can map it.
  kPinned,   // The host can address it.
  kScratch,  // For this process's own steps.
};

struct MemoryInfo {
  uint64_t available;
  uint64_t total;
};

struct Reduction {
  std::span<const std::byte* const> sources;
  std::span<std::byte* const> destinations;
  size_t count;
  size_t element_bytes;
  HcclDataType type;
  HcclReduceOp op;
  ReduceKernel host_kernel;
  StorePolicy stores;
};

// Any thread may call any of these. A device lasts as long as the process.
class Device {
 public:
  struct Traits {
    bool is_host;
    uint64_t caller_runs_below;  // Smaller calls start on the caller's thread.
    uint64_t
        zero_copy_bytes;    // Smaller payloads are staged: that is quicker than awaiting the peer.
    size_t bytes_per_poll;  // About a millisecond of copying.
  };

  explicit Device(const Traits& traits) : traits(traits) {}
  virtual ~Device() = default;

  // These three take any memory of this process, and return when the work is done. So no work on a
  // GPU ever waits for other work. The ranges of a copy may overlap.
  virtual absl::Status Copy(void* to, const void* from, size_t bytes) = 0;
  virtual absl::Status Fill(void* to, uint8_t value, size_t bytes) = 0;
  // Every device gives the same bits.
  virtual absl::Status Reduce(const Reduction& reduction) = 0;

  // Aligned to at least 64 bytes. Fails with ACL_ERROR_RT_MEMORY_ALLOCATION.
  virtual absl::StatusOr<std::shared_ptr<std::byte>> Allocate(size_t bytes, MemorySpace space) = 0;
  virtual absl::StatusOr<MemoryInfo> GetMemoryInfo() = 0;
  // Gives the driver what has been freed, waiting up to `timeout` for peers to close it.
  virtual void ReleaseFreed(Duration /*timeout*/) {}
  // Whether the device's driver allocated or pinned the memory.
  virtual bool IsDriverMemory(const void* /*data*/) { return false; }

  // Makes a CUDA context, or none, the calling thread's, and returns the one that was.
  virtual void* SwapContext(void* /*context*/) { return nullptr; }
  virtual void* context() const { return nullptr; }

  const Traits traits;
};

Device& HostDevice();
// What the machine and this process's control groups allow, less a margin for everything else.
// Going past it would not fail but wake the kernel's OOM killer.
MemoryInfo ReadHostMemory();

// Working memory that grows, and loses its contents when it does.
class DeviceBuffer {
 public:
  absl::Status Fit(Device& device, size_t bytes, MemorySpace space = MemorySpace::kDevice);
  std::byte* data() const { return data_.get(); }
  size_t bytes() const { return bytes_; }

 private:
  std::shared_ptr<std::byte> data_;
  size_t bytes_ = 0;
};

}  // namespace hcclx::device
