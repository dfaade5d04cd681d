#include "device/device.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "base/log.h"
#include "device/memory/arena.h"

namespace hcclx::device {
namespace {

class Host final : public Device {
 public:
  Host()
      : Device({.is_host = true,
                .caller_runs_below = (16 << 10) + 1,
                .zero_copy_bytes = 2 << 10,
                .bytes_per_poll = 4 << 20}) {
    Log(LogLevel::kDebug, "the host reduces with its ", FastestKernels().name, " kernels");
  }

  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    std::memmove(to, from, bytes);
    return absl::OkStatus();
  }

  absl::Status Fill(void* to, uint8_t value, size_t bytes) override {
    std::memset(to, value, bytes);
    return absl::OkStatus();
  }

  absl::Status Reduce(const Reduction& reduction) override {
    reduction.host_kernel(reduction.sources, reduction.destinations, reduction.count,
                          reduction.stores);
    return absl::OkStatus();
  }

  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(size_t bytes, MemorySpace space) override {
    if (space != MemorySpace::kScratch) return ArenaAllocate(bytes);
    constexpr std::align_val_t kAligned{kCacheLine};
    return std::shared_ptr<std::byte>(static_cast<std::byte*>(operator new(bytes, kAligned)),
                                      [](std::byte* data) { operator delete(data, kAligned); });
  }

  absl::StatusOr<MemoryInfo> GetMemoryInfo() override { return ReadHostMemory(); }
};

}  // namespace

Device& HostDevice() {
  static Device* const kHost = new Host;
  return *kHost;
}

absl::Status DeviceBuffer::Fit(Device& device, size_t bytes, MemorySpace space) {
  if (bytes <= bytes_) return absl::OkStatus();
  // Doubling keeps a rising series of sizes from allocating at each call.
  const size_t grown =
      std::max(bytes, std::min(std::bit_ceil(bytes), 2 * std::exchange(bytes_, 0)));
  data_.reset();
  HCCLX_ASSIGN_OR_RETURN(data_, device.Allocate(grown, space));
  bytes_ = grown;
  return absl::OkStatus();
}

}  // namespace hcclx::device
