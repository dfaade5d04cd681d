// The Linux control groups whose limits bind this process.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace hcclx::inline base {

struct Cgroup {
  std::string folder;
  bool version2 = false;
};

// This process's group for `controller` ("cpu", "memory") and then its ancestors, in either
// version. Some may not exist, since a container sees its own group as the root. Tests give a
// `root` that stands for "/".
std::vector<Cgroup> EnclosingCgroups(absl::string_view controller, const std::string& root = "");

// The number that begins the file, or that follows `key` at the start of a line.
std::optional<uint64_t> ReadNumber(const std::string& path, absl::string_view key = "");

}  // namespace hcclx::inline base
