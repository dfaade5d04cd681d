// Turns what the ranks reported into failures, and shows both.
#pragma once

#include <map>
#include <set>
#include <string>

#include "hcomm/health/health.pb.h"

namespace hcclx {

struct Snapshot {
  std::map<uint64_t, wire::JobStatus> jobs;
  std::set<uint32_t> unanswering_pids;  // Local ranks that did not answer.
};

std::string AsText(const Snapshot& snapshot);
// One line.
std::string AsJson(const Snapshot& snapshot);

}  // namespace hcclx
