#include "transport/device/visible_devices.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace hcclx {

absl::StatusOr<std::vector<int32_t>> VisibleDevices(const DeviceSettings& settings) {
  std::vector<int32_t> ids;
  if (!settings.visible) {
    ids.resize(settings.count);
    std::iota(ids.begin(), ids.end(), 0);
    return ids;
  }
  for (const absl::string_view token : absl::StrSplit(*settings.visible, ',')) {
    uint32_t id = 0;
    if (!std::all_of(token.begin(), token.end(), absl::ascii_isdigit) ||
        !absl::SimpleAtoi(token, &id) || id >= settings.count) {
      break;
    }
    if (!ids.empty() && static_cast<int32_t>(id) <= ids.back()) {
      return AclError(ACL_ERROR_RT_NO_DEVICE, "ASCEND_RT_VISIBLE_DEVICES=", *settings.visible,
                      ": the ids must rise, with no repeats");
    }
    ids.push_back(static_cast<int32_t>(id));
  }
  if (ids.empty()) {
    return AclError(ACL_ERROR_RT_NO_DEVICE, "ASCEND_RT_VISIBLE_DEVICES=", *settings.visible,
                    " does not begin with an id below ", settings.count, " (HCCLX_DEVICE_COUNT)");
  }
  return ids;
}

}  // namespace hcclx
