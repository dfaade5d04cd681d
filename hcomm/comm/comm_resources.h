// The links, plans and executors of one rank of a communicator. Its queued calls share it, so it
// can outlive the handle.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "hcomm/comm/collective_queue.h"
#include "hcomm/comm/p2p_queue.h"
#include "hcomm/control/control_service.h"
#include "transport/transport.h"

namespace hcclx::comm {

using config::Settings;
using control::ControlService;
using health::CommHealth;
using health::Membership;

// A communicator's health, with the service that it needs.
struct CommControl {
  std::shared_ptr<ControlService> service;
  std::shared_ptr<CommHealth> health;
};

// The communicator's lock guards all that is not in a running call's hands.
class CommResources {
 public:
  static absl::StatusOr<std::shared_ptr<CommResources>> Create(
      const std::shared_ptr<ControlService>& service, Membership membership,
      const Settings& settings, device::Device& device);

  CommResources(CommControl control, std::vector<const transport::Transport*> transports,
                const Settings& settings, device::Device& device);
  ~CommResources();
  CommResources(const CommResources&) = delete;
  CommResources& operator=(const CommResources&) = delete;

  const CommControl& control() const { return control_; }
  CommHealth& health() const { return *control_.health; }
  CollectiveQueue& QueueOf(Operation operation) {
    return operation == Operation::kBarrier ? barriers_ : collectives_;
  }
  const schedule::Topology& topology() const { return topology_; }
  P2pQueue& P2pQueueOf(uint32_t peer) {
    P2pQueue* queue = p2p_queues_[peer].load(std::memory_order_acquire);
    return queue != nullptr ? *queue : OpenP2pQueue(peer);
  }
  void DropUnmatchedReceives() { p2p_limits_.drop_unmatched = true; }

  uint64_t PayloadSentOver(absl::string_view transport) const;  // Over all, if it is empty.
  // Grows whenever data moves.
  uint64_t Activity() const;
  // Whether a failed call is still taking its buffers back.
  bool Revoking() const;

 private:
  Planner::Input PlannerInputOf(TrafficClass traffic_class, const Settings& settings);
  size_t SlotBytes(TrafficClass traffic_class) const;
  Link& LinkTo(TrafficClass traffic_class, uint32_t peer);
  P2pQueue& OpenP2pQueue(uint32_t peer);

  const CommControl control_;
  const bootstrap::PeerTable& peer_table_;
  const std::vector<const transport::Transport*> transports_;  // By peer.
  const schedule::Topology topology_;
  device::Device& device_;
  std::optional<Backoff::Oversubscription> oversubscription_;
  const uint64_t buffer_bytes_;
  // For these two, which the service thread adds to when it drains a queue.
  mutable std::recursive_mutex mutex_;
  std::map<std::pair<TrafficClass, uint32_t>, std::unique_ptr<Link>> links_;
  std::list<P2pQueue> open_p2p_queues_;
  std::vector<std::atomic<P2pQueue*>> p2p_queues_;  // By peer.
  P2pLimits p2p_limits_;
  CollectiveQueue collectives_;
  CollectiveQueue barriers_;
};

}  // namespace hcclx::comm
