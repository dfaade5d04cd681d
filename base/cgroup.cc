#include "base/cgroup.h"

#include <algorithm>
#include <fstream>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/fd.h"

namespace hcclx::inline base {

std::vector<Cgroup> EnclosingCgroups(absl::string_view controller, const std::string& root) {
  std::vector<Cgroup> groups;
  const StdioGuard guard;
  std::ifstream memberships(root + "/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    // "4:cpu,cpuacct:/a/b" in version 1, and "0::/a/b" in version 2.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const bool version2 = fields[1].empty();
    const std::vector<absl::string_view> controllers = absl::StrSplit(fields[1], ',');
    if (!version2 && std::ranges::find(controllers, controller) == controllers.end()) continue;
    const std::string mount =
        absl::StrCat(root, "/sys/fs/cgroup", version2 ? "" : absl::StrCat("/", controller));
    for (std::string path = fields[2] == "/" ? "" : fields[2];; path.resize(path.rfind('/'))) {
      groups.push_back({mount + path, version2});
      if (path.find('/') == std::string::npos) break;
    }
  }
  return groups;
}

std::optional<uint64_t> ReadNumber(const std::string& path, absl::string_view key) {
  const StdioGuard guard;
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  uint64_t number = 0;
  if (file >> number) return number;
  return std::nullopt;
}

}  // namespace hcclx::inline base
