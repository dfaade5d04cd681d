#include "hcomm/schedule/topology.h"

#include <algorithm>
#include <unordered_map>

namespace hcclx::schedule {

Topology::Topology(std::span<const uint32_t> labels) {
  std::unordered_map<uint32_t, uint32_t> server_of_label;
  for (uint32_t rank = 0; rank < labels.size(); ++rank) {
    const auto [entry, is_new] = server_of_label.try_emplace(labels[rank], servers_.size());
    if (is_new) servers_.emplace_back();
    std::vector<uint32_t>& server = servers_[entry->second];
    server.push_back(rank);
    server_of_.push_back(entry->second);
    largest_server_ = std::max<uint32_t>(largest_server_, server.size());
  }
}

Topology Topology::Even(uint32_t ranks, uint32_t servers) {
  std::vector<uint32_t> labels(ranks);
  for (uint32_t rank = 0; rank < ranks; ++rank) labels[rank] = uint64_t{rank} * servers / ranks;
  return Topology(labels);
}

}  // namespace hcclx::schedule
