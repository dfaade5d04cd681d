// The memory that this process allocates on cards, and lends to other processes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "base/clock.h"
#include "transport/device/gpu.h"

namespace hcclx {

enum class GpuSpace : bool { kCard, kPinned };

// Aligned to at least 256 bytes. Fails with ACL_ERROR_RT_MEMORY_ALLOCATION.
absl::StatusOr<void*> GpuAllocate(Gpu& gpu, size_t bytes, GpuSpace space);

// False if GpuAllocate did not return this. The driver gets the memory at a CollectGpuMemory when
// no other process has it open, as CUDA requires.
bool GpuFree(void* data);

// Gives the driver what this process no longer needs: peers' freed memory, and its own, for whose
// closing it waits up to `patience`. That waits for all work on the card, so calls avoid it.
void CollectGpuMemory(Duration patience = {});

// What a block of card memory looks like in its owner's arena. A process that has the block open
// holds a read lock on the record's first byte, which the kernel drops if that process dies.
struct ExportRecord {
  uint64_t id;  // Zero once the block has been freed.
  uint64_t bytes;
  IpcHandle handle;
};

struct SharedPlace {
  uint64_t record = 0;  // Its offset in the arena.
  uint64_t id = 0;      // Unique in the process; zero for no place.
  uint64_t offset = 0;
};

// No place for memory that is not ours: its owner could free it while a peer has it open.
absl::StatusOr<SharedPlace> ShareGpuMemory(const void* data, size_t bytes);

// Working memory that grows, and loses its contents when it does.
class GpuBuffer {
 public:
  GpuBuffer() = default;
  GpuBuffer(const GpuBuffer&) = delete;
  GpuBuffer& operator=(const GpuBuffer&) = delete;
  ~GpuBuffer() { Release(); }

  absl::Status Fit(Gpu& gpu, size_t bytes, GpuSpace space = GpuSpace::kCard);
  std::byte* data() const { return data_; }

 private:
  void Release();

  std::byte* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace hcclx
