#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace hcclx::schedule {

// Which ranks share a server. Servers are ordered by their lowest rank, and may differ in size.
class Topology {
 public:
  // Ranks with equal labels share a server.
  explicit Topology(std::span<const uint32_t> labels);

  // Consecutive ranks, spread as evenly as possible.
  static Topology Even(uint32_t ranks, uint32_t servers);

  uint32_t size() const { return server_of_.size(); }
  const std::vector<std::vector<uint32_t>>& servers() const { return servers_; }
  uint32_t server_of(uint32_t rank) const { return server_of_[rank]; }
  uint32_t largest_server() const { return largest_server_; }

 private:
  std::vector<std::vector<uint32_t>> servers_;
  std::vector<uint32_t> server_of_;
  uint32_t largest_server_ = 0;
};

}  // namespace hcclx::schedule
