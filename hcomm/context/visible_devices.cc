#include "hcomm/context/context.h"

#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/log.h"
#include "base/text.h"

namespace hcclx::context {

// As on Ascend, the list ends at its first bad item.
absl::StatusOr<std::vector<int32_t>> VisibleDevices(const config::DeviceSettings& settings) {
  std::vector<int32_t> ids;
  if (settings.visible.empty()) {
    ids.resize(settings.count);
    std::iota(ids.begin(), ids.end(), 0);
    return ids;
  }
  const std::string prefix =
      absl::StrCat("ASCEND_RT_VISIBLE_DEVICES is ", Quoted(settings.visible), ", but ");
  std::string problem;
  for (const absl::string_view item :
       absl::StrSplit(settings.visible, ',', absl::SkipWhitespace())) {
    const auto range = ParseRange(item, 0, UINT32_MAX);
    if (!range) {
      problem = absl::StrCat(Quoted(item), " is neither an id nor a range such as 0-3");
      break;
    }
    if (!ids.empty() && range->first <= static_cast<uint64_t>(ids.back())) {
      return AclError(ACL_ERROR_RT_NO_DEVICE, prefix, "the ids must rise, with no repeats");
    }
    uint64_t id = range->first;
    while (id <= range->second && id < settings.count) ids.push_back(static_cast<int32_t>(id++));
    if (id <= range->second) {
      problem = absl::StrCat("there is no device ", id, " among ", settings.count,
                             " (HCCLX_DEVICE_COUNT)");
      break;
    }
  }
  if (ids.empty()) {
    return AclError(ACL_ERROR_RT_NO_DEVICE, prefix, problem.empty() ? "it has no id" : problem);
  }
  if (!problem.empty()) WarnOnce(absl::StrCat(prefix, problem, "; the list ends there"));
  return ids;
}

}  // namespace hcclx::context
