// The GPU memory of one other process that this one has open. Opening takes milliseconds, so a
// block stays open until its owner frees it.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "device/memory/gpu_memory.h"

namespace hcclx::device {

// Any thread may call any of these.
class GpuImports {
 public:
  // One per process and GPU, however many links lead there. `arena` is that process's memfd.
  static absl::StatusOr<std::shared_ptr<GpuImports>> Of(uint64_t process, int arena, Gpu& gpu);

  static void CloseAllFreed();
  // Whether a block of any process is open at this address.
  static bool AnyHas(const void* address);

  // Owns `arena`, which shares its locks with no other descriptor.
  GpuImports(int arena, Gpu& gpu) : arena_(arena), gpu_(gpu) {}
  ~GpuImports();
  GpuImports(const GpuImports&) = delete;
  GpuImports& operator=(const GpuImports&) = delete;

  // Keeps its block open, and must not outlive this. Null if the owner has freed the block.
  absl::StatusOr<std::shared_ptr<std::byte>> Open(const GpuIpcAddress& place, size_t bytes);

 private:
  struct Opened {
    uint64_t record;
    uint64_t bytes;
    std::shared_ptr<std::byte> base;
  };

  absl::Status OpenBlock(const GpuIpcAddress& place);
  void CloseFreed();
  ExportRecord Read(uint64_t record) const;
  bool Lock(uint64_t record, int16_t type) const;

  const int arena_;
  Gpu& gpu_;
  std::atomic<bool> keeps_locks_{false};  // Until the process ends: a block would not close.
  std::mutex mutex_;
  std::map<uint64_t, Opened> opened_;  // By id.
};

}  // namespace hcclx::device
