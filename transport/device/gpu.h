// A card, as the rest of the runtime sees it. The host device has none: a null Gpu* means the host.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "base/status.h"

namespace hcclx {

// Names a whole allocation to another process.
using IpcHandle = std::array<std::byte, 64>;

struct GpuReduction {
  std::span<const std::byte* const> sources;
  std::span<std::byte* const> destinations;
  size_t count;
  HcclDataType type;
  HcclReduceOp op;
};

// Any thread may call any of these, whatever its current CUDA context.
class Gpu {
 public:
  struct Room {
    size_t available;
    size_t total;
  };

  virtual ~Gpu() = default;

  virtual absl::StatusOr<Room> FreeRoom() = 0;
  // The driver's context, for SwapCudaContext.
  virtual void* context() const = 0;

  // These three take any memory of this process, and return when the card has finished. So no work
  // on a card ever waits for other work, which is what could leave one stuck.
  virtual absl::Status Copy(void* to, const void* from, size_t bytes) = 0;
  virtual absl::Status Fill(void* to, uint8_t value, size_t bytes) = 0;
  // Gives the same bits as the host's kernels.
  virtual absl::Status Reduce(const GpuReduction& reduction) = 0;

  // False for ordinary host memory.
  virtual bool Knows(const void* data) = 0;

  // The driver's own allocations, on the card or `pinned` on the host. Use gpu_memory.h instead.
  virtual absl::StatusOr<std::byte*> Allocate(size_t bytes, bool pinned) = 0;
  virtual void Free(std::byte* allocation, bool pinned) = 0;
  virtual absl::StatusOr<IpcHandle> Export(std::byte* allocation) = 0;
  virtual absl::StatusOr<std::byte*> Import(const IpcHandle& handle) = 0;
  // False if it stays open, as it does on a card that has failed.
  virtual bool Close(std::byte* imported) = 0;
};

// These fail with the cause if the build has no CUDA, or the machine no driver or no card.
absl::StatusOr<int> GpuCount();
// Lasts as long as the process.
absl::StatusOr<Gpu*> OpenGpu(int ordinal);

// Makes a context, or none, the calling thread's, and returns the one that was. Needs an open Gpu.
void* SwapCudaContext(void* context);

// memmove and memset on either kind of device.
inline absl::Status CopyOn(Gpu* gpu, void* to, const void* from, size_t bytes) {
  if (gpu != nullptr) return gpu->Copy(to, from, bytes);
  std::memmove(to, from, bytes);
  return absl::OkStatus();
}

inline absl::Status FillOn(Gpu* gpu, void* to, uint8_t value, size_t bytes) {
  if (gpu != nullptr) return gpu->Fill(to, value, bytes);
  std::memset(to, value, bytes);
  return absl::OkStatus();
}

}  // namespace hcclx
