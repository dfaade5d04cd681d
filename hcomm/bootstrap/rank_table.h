// Rank tables of every format, reduced to what a job needs. Nothing here uses the network.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/status.h"

namespace hcclx::bootstrap {

inline constexpr uint32_t kMaxTableRanks = 65536;

struct RankTable {
  struct Rank {
    uint32_t server = 0;     // An index into `servers`.
    uint32_t device_id = 0;  // A label: this machine may have no such device.
    std::string pod_name;    // Empty outside the pod form.
    std::optional<uint16_t> host_port;

    bool operator==(const Rank&) const = default;
  };

  struct Server {
    std::string id;
    // The best host address that the table gives, and the field that gave it. Both may be empty.
    // Never a device's address.
    std::string host_ip;
    std::string host_field;
    std::string super_pod;
    std::vector<uint32_t> ranks;  // Rising.

    bool operator==(const Server&) const = default;
  };

  std::string name;             // For messages; usually the path.
  std::string format;           // "1.0", "1.2", "2.0", "group_list-pod" or "group_list-lab"
  std::vector<Rank> ranks;      // In rank order.
  std::vector<Server> servers;  // In the order of their first ranks.
  std::vector<std::string> warnings;
};

absl::StatusOr<RankTable> ParseRankTable(absl::string_view json, absl::string_view name);

// Waits while the file's status says that a controller is still writing it.
absl::StatusOr<RankTable> LoadRankTable(const std::string& path, Duration wait_for_completed);

// Reads a RANK_ID. In a pod with several ranks, `physical_device` (-1 if unknown) picks among them.
absl::StatusOr<uint32_t> RankOfIdentity(const RankTable& table, absl::string_view rank_or_pod_name,
                                        int32_t physical_device);

}  // namespace hcclx::bootstrap
