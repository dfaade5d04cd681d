#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace hcclx::inline base {

// A limit on processor time, such as `docker --cpus` sets. It leaves the affinity mask whole.
struct CpuQuota {
  double cores = 0;  // May be a fraction.
  // Equal in the processes of one host that share the quota, even across containers. Never 0.
  uint64_t group = 0;
};

// The tightest quota of this process's control group and its ancestors, if any has one. Tests give
// a `root` that stands for "/".
std::optional<CpuQuota> ReadCpuQuota(const std::string& root = "");

}  // namespace hcclx::inline base
