// A GPU: a device whose memory comes from a driver, and which other processes open by a handle.
#pragma once

#include <array>

#include "device/device.h"

namespace hcclx::device {

// Names a whole allocation to another process.
using IpcHandle = std::array<std::byte, 64>;

class Gpu : public Device {
 public:
  // No call starts inline, because its caller would have to wait for the GPU.
  Gpu()
      : Device({.is_host = false,
                .caller_runs_below = 0,
                .zero_copy_bytes = 0,
                .bytes_per_poll = 256 << 20}) {}

  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(size_t bytes, MemorySpace space) final;
  // It waits for all work on the GPU, so calls avoid it.
  void ReleaseFreed(Duration timeout) final;

  // The driver's own blocks, on the GPU or `pinned` on the host, which Allocate divides.
  virtual absl::StatusOr<std::byte*> AllocateBlock(size_t bytes, bool pinned) = 0;
  virtual void FreeBlock(std::byte* block, bool pinned) = 0;
  virtual absl::StatusOr<IpcHandle> Export(std::byte* block) = 0;
  virtual absl::StatusOr<std::byte*> Import(const IpcHandle& handle) = 0;
  // False if it stays open, as it does on a GPU that has failed.
  virtual bool Close(std::byte* imported) = 0;
};

// These fail with the cause if the build has no CUDA, or the machine no driver or no GPU.
absl::StatusOr<int> GpuCount();
// `timeout` bounds the wait for each copy or reduction.
absl::StatusOr<Device*> OpenGpu(int ordinal, Duration timeout);

}  // namespace hcclx::device
