#include "device/device.h"

#include <unistd.h>

#include <algorithm>
#include <string>

#include "base/cgroup.h"

namespace hcclx::device {
namespace {

constexpr uint64_t kMargin = uint64_t{64} << 20;
constexpr uint64_t kNoLimit = uint64_t{1} << 60;  // Version 1 writes "none" as a huge number.

struct CgroupFiles {
  const char *limit, *usage, *active_cache, *inactive_cache;
};
constexpr CgroupFiles kVersion1 = {"/memory.limit_in_bytes", "/memory.usage_in_bytes",
                                   "total_active_file", "total_inactive_file"};
constexpr CgroupFiles kVersion2 = {"/memory.max", "/memory.current", "active_file",
                                   "inactive_file"};

void ApplyLimit(const Cgroup& group, MemoryInfo& memory) {
  const CgroupFiles& files = group.version2 ? kVersion2 : kVersion1;
  const auto limit = ReadNumber(group.folder + files.limit);
  if (!limit || *limit >= kNoLimit) return;
  const std::string statistics = group.folder + "/memory.stat";
  const uint64_t cache = ReadNumber(statistics, files.active_cache).value_or(0) +
                         ReadNumber(statistics, files.inactive_cache).value_or(0);
  const uint64_t usage = ReadNumber(group.folder + files.usage).value_or(0);
  const uint64_t used = std::min(*limit, usage - std::min(usage, cache));
  memory.available = std::min(memory.available, *limit - used);
  memory.total = std::min(memory.total, *limit);
}

}  // namespace

MemoryInfo ReadHostMemory() {
  const auto installed = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  MemoryInfo memory{ReadNumber("/proc/meminfo", "MemAvailable:").value_or(installed / 1024) * 1024,
                    installed};
  for (const Cgroup& group : EnclosingCgroups("memory")) ApplyLimit(group, memory);
  memory.available -= std::min(memory.available, kMargin);
  return memory;
}

}  // namespace hcclx::device
