// The state behind the Hcom calls. There is one per process, not one per device, so what a call
// finds never depends on the thread that makes it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "hccl/hcom.h"
#include "hcomm/bootstrap/rendezvous_spec.h"
#include "hcomm/config/settings.h"
#include "hcomm/graph/fusion_planner.h"

namespace hcclx::graph {

class HcomWorld {
 public:
  // What the rank queries need to know of a group.
  struct Members {
    std::vector<uint32_t> ranks;        // World ranks, in the group's order.
    std::vector<uint32_t> local_ranks;  // Those of them on this rank's server.
    uint32_t self = 0;                  // This rank in the world; perhaps not a member.
  };

  static HcomWorld& Get();

  // Blocks until the ranks have met. A failure changes nothing.
  absl::Status Create(const bootstrap::RendezvousSpec& rendezvous,
                      const config::Settings& settings);
  absl::Status Destroy();
  bool exists();

  // In all of these a null `group` is the world.
  absl::Status CreateGroup(const char* group, std::vector<uint32_t> ranks);
  absl::Status DestroyGroup(const char* group);
  absl::StatusOr<HcclComm> CommOf(const char* group);
  absl::StatusOr<Members> MembersOf(const char* group);
  absl::Status ChangeSplit(const char* group, const std::function<void(SplitStrategy&)>& change);
  SplitStrategies splits();

 private:
  struct NamedGroup {
    std::vector<uint32_t> ranks;
    HcclComm comm = nullptr;  // Null until the world exists, and for a rank outside the group.
  };
  using Groups = std::map<std::string, NamedGroup, std::less<>>;

  struct World {
    HcclComm comm = nullptr;
    uint32_t rank = 0;
    std::vector<uint32_t> server_of_rank;
  };

  static absl::Status Populate(World& world, Groups& groups);
  static absl::Status Join(const World& world, const std::string& name, NamedGroup& group);
  static absl::Status DestroyComms(HcclComm world, const Groups& groups);
  absl::StatusOr<const NamedGroup*> Find(const char* group) const;

  // Held throughout the slow calls that create and destroy. Changing `world_` or `groups_` takes
  // both locks and reading takes either, so an operator or a query never waits for a peer.
  std::mutex lifecycle_mutex_;
  std::mutex mutex_;
  std::optional<World> world_;
  Groups groups_;  // The world's among them, once it exists.
  SplitStrategies splits_;
};

}  // namespace hcclx::graph
