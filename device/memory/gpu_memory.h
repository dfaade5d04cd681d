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

// No place for memory that is not ours: its owner could free it while a peer has it open.
absl::StatusOr<GpuIpcAddress> ShareGpuMemory(const void* data, size_t bytes);

}  // namespace hcclx::device
