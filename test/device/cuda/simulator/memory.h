// The simulated driver's allocations. The host faults if it touches a GPU's memory, which only
// this simulator reaches, through a second mapping.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <optional>

namespace hcclx::simulator {

inline constexpr size_t kGpuBytes = size_t{8} << 30;

struct Allocation {
  CUdeviceptr base = 0;
  size_t bytes = 0;
  std::byte* contents = nullptr;
  int ordinal = 0;  // Of the context that allocated or imported it.
  int file = -1;
  enum class Kind : char { kDevice, kPool, kPinned, kImported } kind = Kind::kDevice;

  std::byte* At(CUdeviceptr address) const { return contents + (address - base); }
};

// Ends the process: for what CUDA leaves undefined.
[[noreturn]] void Undefined(const char* what);

// The allocation that holds `address`. Running past its end is undefined.
std::optional<Allocation> Find(CUdeviceptr address, size_t bytes = 0);

size_t BytesInUse(int ordinal);
CUdeviceptr Allocate(int ordinal, size_t bytes, Allocation::Kind kind);
CUresult Release(CUdeviceptr base, Allocation::Kind kind);

// `only_visible` is the one GPU that the process sees, or negative if it sees all.
CUresult Export(CUdeviceptr base, int only_visible, CUipcMemHandle& handle);
CUresult Import(int ordinal, int only_visible, const CUipcMemHandle& handle, bool peer_access,
                CUdeviceptr& base);

}  // namespace hcclx::simulator
