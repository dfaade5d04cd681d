#pragma once

#include <cstdint>
#include <vector>

#include "base/status.h"
#include "hcomm/config/settings.h"

namespace hcclx::context {

// The physical id of each device that the user sees. Never empty.
absl::StatusOr<std::vector<int32_t>> VisibleDevices(const config::DeviceSettings& settings);

}  // namespace hcclx::context
