#include "base/cpu_quota.h"

#include <sys/stat.h>

#include <fstream>

#include "base/cgroup.h"
#include "base/fd.h"

namespace hcclx::inline base {
namespace {

// Version 2 writes "none" as "max", and version 1 as -1.
std::optional<double> AllowedCores(const Cgroup& group) {
  double quota = 0;
  double period = 0;
  if (group.version2) {
    std::ifstream(group.folder + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(group.folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(group.folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return quota / period;
}

}  // namespace

std::optional<CpuQuota> ReadCpuQuota(const std::string& root) {
  const StdioGuard guard;
  std::optional<CpuQuota> tightest;
  for (const Cgroup& group : EnclosingCgroups("cpu", root)) {
    const std::optional<double> cores = AllowedCores(group);
    // An ancestor wins a tie, since more processes share it.
    if (!cores || (tightest && tightest->cores < *cores)) continue;
    // Every container calls its own group "/", but the inode is the kernel's id for it.
    struct stat folder {};
    if (stat(group.folder.c_str(), &folder) == 0) tightest = {*cores, folder.st_ino};
  }
  return tightest;
}

}  // namespace hcclx::inline base
