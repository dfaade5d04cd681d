// The GPU memory that this process allocates, as other processes see it. The driver gets a freed
// block back only when none of them has it open, as CUDA requires.
#pragma once

#include <cstddef>
#include <cstdint>

#include "device/gpu.h"

namespace hcclx::device {

// What a block of GPU memory looks like in its owner's arena. A process that has the block open
// holds a read lock on the record's first byte, which the kernel drops if that process dies.
struct ExportRecord {
  uint64_t id;  // Zero once the block has been freed.
  uint64_t bytes;
  IpcHandle handle;
};

struct GpuIpcAddress {
  uint64_t record = 0;  // Its offset in the arena.
  uint64_t id = 0;      // Unique in the process; zero for no place.
  uint64_t offset = 0;
};

// No place for memory that is not ours, whose owner could free it while a peer has it open, nor
// for another GPU's, which the peer may not reach.
absl::StatusOr<GpuIpcAddress> ShareGpuMemory(const Gpu& gpu, const void* data, size_t bytes);

// For an address that the program has freed: whether another allocator, the driver's or the
// host's, has given it to the program since.
bool WasAllocatedElsewhere(const void* address);

// For when work that was given up may yet run. It may write to the memory of any GPU.
void StopReusingGpuMemory();

}  // namespace hcclx::device
