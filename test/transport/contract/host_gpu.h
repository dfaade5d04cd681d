// A GPU whose memory is the heap, so that a test can read and write what the GPU links hand out.
#pragma once

#include <cstdlib>
#include <cstring>

#include "device/gpu.h"

namespace hcclx::transport {

class HostGpu final : public device::Gpu {
 public:
  absl::StatusOr<device::MemoryInfo> GetMemoryInfo() override { return Unused(); }

  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    return bytes == 0 ? absl::OkStatus() : device::HostDevice().Copy(to, from, bytes);
  }
  absl::Status Fill(void* /*to*/, uint8_t /*value*/, size_t /*bytes*/) override { return Unused(); }
  absl::Status Reduce(const device::Reduction& /*reduction*/) override { return Unused(); }
  bool IsDriverMemory(const void* /*data*/) override { return true; }

  absl::StatusOr<std::byte*> AllocateBlock(size_t bytes, bool /*pinned*/) override {
    return static_cast<std::byte*>(std::aligned_alloc(256, bytes));
  }
  void FreeBlock(std::byte* allocation, bool /*pinned*/) override { std::free(allocation); }

  absl::StatusOr<device::IpcHandle> Export(std::byte* allocation) override {
    device::IpcHandle handle{};
    std::memcpy(handle.data(), static_cast<void*>(&allocation), sizeof(allocation));
    return handle;
  }
  absl::StatusOr<std::byte*> Import(const device::IpcHandle& handle) override {
    std::byte* allocation = nullptr;
    std::memcpy(static_cast<void*>(&allocation), handle.data(), sizeof(allocation));
    return allocation;
  }
  bool Close(std::byte* /*imported*/) override { return true; }

 private:
  static absl::Status Unused() { return Error(HCCL_E_NOT_SUPPORT, "no link needs this"); }
};

}  // namespace hcclx::transport
