// What mpirun, srun and torchrun tell a rank about its job.
#pragma once

#include <cstdint>
#include <string>

#include "base/status.h"
#include "hcomm/config/settings.h"

namespace hcclx::bootstrap {

enum class Launcher : uint8_t { kNone, kTorchrun, kRankTable, kOpenMpi, kHydra, kSlurm, kPlain };

// The innermost one, if several have left their variables.
Launcher DetectLauncher();

struct LauncherInfo {
  const char* name = "";
  uint32_t rank = 0;
  uint32_t size = 0;
  uint32_t local_rank = 0;
  bool one_node = false;
  std::string job_id;
  std::string node;       // Empty if unknown.
  std::string root_host;  // Where rank 0 should be; empty if unknown.
};

// For any launcher but kNone and kRankTable.
absl::StatusOr<LauncherInfo> ReadLauncherInfo(Launcher launcher, const config::Settings& settings);

}  // namespace hcclx::bootstrap
