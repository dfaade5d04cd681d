// Does the copying and reducing of one rank's calls on its card.
#pragma once

#include <functional>
#include <span>

#include "transport/device/gpu_memory.h"
#include "transport/link.h"

namespace hcclx {

// Each returns false after it has told `on_failure`, which must fail the rank's calls.
class GpuSteps {
 public:
  GpuSteps(Gpu& gpu, std::function<void(absl::Status)> on_failure)
      : gpu_(gpu), on_failure_(std::move(on_failure)) {}

  Gpu& gpu() const { return gpu_; }

  // Does nothing if `from` is null or is `to`.
  bool Copy(std::byte* to, const std::byte* from, size_t bytes) const;
  bool Reduce(std::span<const std::byte* const> sources, std::span<std::byte* const> destinations,
              size_t count, const Signature& signature) const;
  bool Fit(GpuBuffer& buffer, size_t bytes) const;

 private:
  bool Check(absl::Status status) const;

  Gpu& gpu_;
  const std::function<void(absl::Status)> on_failure_;
};

}  // namespace hcclx
