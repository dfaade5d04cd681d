// Heartbeats, and the spreading of bad news. Used on the service thread alone.
//
// Each rank pings the next two that are not lost, and passes news to those and to the two before.
// So its traffic does not grow with the job, and one stopped rank holds no news up. A peer is:
// - alive, until a ping or a query makes it overdue; any message from it makes it alive again;
// - lost, for good: ENDED (nobody listens), DIED (its connection closed without a goodbye), LEFT
// (it
//   said goodbye) or SILENT (overdue for the whole timeout). A later kind replaces an earlier one.
// News is sent on before this rank acts on it, and a new neighbour hears all of it again.
#pragma once

#include <deque>
#include <set>
#include <vector>

#include "hcomm/control/comm_registry.h"
#include "hcomm/control/control_connections.h"

namespace hcclx::control {

class HeartbeatRing {
 public:
  HeartbeatRing(transport::Reactor& reactor, const bootstrap::PeerTable& peer_table,
                ControlConnections& connections, CommRegistry& registry, Duration timeout);

  // `on_beat` runs at each heartbeat for each open communicator.
  void Start(std::function<void(const std::shared_ptr<health::CommHealth>&)> on_beat);

  // News is passed on first, and only then put in the communicators.
  void Publish(const wire::PeerExit& peer_exit);
  void Publish(const wire::CommFailure& failure);
  bool has_failed(uint64_t communicator) const;
  // Tells a new communicator the old news.
  void ReplayFailures(health::CommHealth& health) const;

  // A rank that was shrunk away may be on the other side of a partition, where we seem silent.
  void IgnoreReportsFrom(uint32_t job_rank) { ignored_reporters_.insert(job_rank); }

  void SayGoodbye(bool exiting);

 private:
  std::vector<uint32_t> Neighbours(bool ahead) const;
  void AwaitGoodbye(wire::PeerExit peer_exit);
  void Repair();
  void SendToNeighbours(const wire::ControlMessage& message);
  void TickAfter(Duration length);
  void Tick(Duration length);

  transport::Reactor& reactor_;
  const bootstrap::PeerTable& peer_table_;
  ControlConnections& connections_;
  CommRegistry& registry_;
  const Duration timeout_;
  const Duration tick_;
  const Duration idle_tick_;
  std::function<void(const std::shared_ptr<health::CommHealth>&)> on_beat_;
  std::set<uint32_t> neighbours_;
  std::set<uint32_t> ignored_reporters_;
  std::deque<wire::CommFailure> failures_;  // The latest, also of communicators that are not ours.
};

}  // namespace hcclx::control
