// Decides which allreduce nodes of a graph run as one, by GE's rules. Pure: no device and no I/O.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "hccl/hcclx_fusion.h"

namespace hcclx::graph {

// The most elements that one collective takes.
inline constexpr uint64_t kMaxFusedCount = 0x7'FFFF'FFFF;

// Where a group's gradients are cut. Percentages win over indexes; with neither, the default holds.
struct SplitStrategy {
  std::vector<float> percentages;
  std::vector<uint32_t> last_indexes;
};

using SplitStrategies = std::map<std::string, SplitStrategy>;  // By group.

absl::Status CheckPercentages(std::span<const float> percentages);
absl::Status CheckLastIndexes(std::span<const uint32_t> last_indexes);

// The indexes of the nodes that run as one, rising.
using Bucket = std::vector<uint32_t>;

// Every node is in one bucket, and buckets are in the order of their last nodes.
absl::StatusOr<std::vector<Bucket>> PlanFusion(std::span<const HcclxFusionNode> nodes,
                                               const SplitStrategies& strategies,
                                               uint64_t buffer_bytes);

}  // namespace hcclx::graph
