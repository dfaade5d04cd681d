// The ids that a scheduler or a launcher has given to this process's job.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "hcomm/config/settings.h"

namespace hcclx::bootstrap {

// Each is "NAME=value". Two ranks belong to different jobs if they have one name with two values.
// A rank may lack a name, as when a batch script starts it through ssh.
using JobIds = std::vector<std::string>;

// Leaves out an allocation of fewer than `hosts` hosts: the other hosts then have other ids.
JobIds SchedulerJobIds(size_t hosts);

// Leaves out a launcher that did not start all `ranks` ranks, for the same reason.
JobIds LauncherJobIds(uint32_t ranks, const config::Settings& settings);

}  // namespace hcclx::bootstrap
