// The host device's memory: one sparse memfd per process, which peers on this host map.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "base/status.h"

namespace hcclx::device {

// The arena's memfd, created on first use and open for the life of the process. It never shrinks.
absl::StatusOr<int> ArenaFd();

// Where [data, data + bytes) lies in that file, if all of it does. Takes no lock for memory from
// aclrtMalloc, nor for foreign memory while no virtual-memory mapping exists.
std::optional<uint64_t> ArenaOffsetOf(const void* data, size_t bytes);

// The same for a part of `output` that a peer is to write. That needs pages on which the program
// has nothing but that output, so that ArenaDetach can take them away.
std::optional<uint64_t> ArenaWritableOffsetOf(std::span<const std::byte> part,
                                              std::span<const std::byte> output);

// Moves the pages under such a part to private memory at the same addresses, where no peer's write
// lands. They are never shared or allocated again.
absl::Status ArenaDetach(std::span<std::byte> part);

// The address that the program gets under the checks, for memory from ArenaAllocate.
absl::StatusOr<void*> ArenaProtectedAddress(const void* data);

inline constexpr size_t kHugePageBytes = size_t{2} << 20;

// Tries to put a block that is smaller than a huge page, and its neighbours, on huge pages. That
// also backs what is free between them.
void ArenaUseHugePages(std::span<const std::byte> block);

// Memory that is backed at once, so that using it cannot fault. It is aligned to at least 128
// bytes, or to a huge page. Fails with ACL_ERROR_RT_MEMORY_ALLOCATION.
absl::StatusOr<std::shared_ptr<std::byte>> ArenaAllocate(size_t bytes, bool huge_aligned = false);

}  // namespace hcclx::device
