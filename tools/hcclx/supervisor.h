// Runs a job's processes and sees that none outlives it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/status.h"

namespace hcclx {

struct RankProcess {
  uint32_t rank = 0;
  std::map<std::string, std::string> variables;  // An empty value unsets one.
  std::vector<int> cpus;                         // Empty: any.
  // Where the library writes why its start-up failed, if another rank is the cause.
  std::filesystem::path startup_error_file;
};

struct Job {
  std::vector<std::string> command;
  std::vector<RankProcess> processes;
  bool tag_output = false;
  bool keep_going = false;
  Duration kill_after{};
  std::filesystem::path scratch;  // Removed at the end, if not empty.
};

// Returns the status to exit with.
absl::StatusOr<int> Supervise(const Job& job);

}  // namespace hcclx
