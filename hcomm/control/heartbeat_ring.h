// Heartbeats, and the spreading of failures and exits. Used on the service thread alone.
//
// Each rank pings the next two that are not lost, and passes reports to those and to the two
// before. So its traffic does not grow with the job, and one stopped rank holds nothing up.
//
// A peer is alive, overdue (after a ping or a query, until any message from it) or lost. Lost is
// final, but its kind can rise from ENDED (nobody listens) over DIED (its connection closed) and
// LEFT (it sent an exit report) to SILENT (overdue for the whole timeout). A report is sent on
// before this rank acts on it, and a new neighbour gets all of them again.
#pragma once

#include <deque>
#include <set>
#include <vector>

#include "hcomm/control/comm_registry.h"
#include "hcomm/control/control_connections.h"

namespace hcclx::control {

class HeartbeatRing {
 public:
  HeartbeatRing(Reactor& reactor, const PeerTable& peer_table, ControlConnections& connections,
                CommRegistry& registry, Duration timeout);

  // `on_beat` runs at each heartbeat for each open communicator.
  void Start(std::function<void(const std::shared_ptr<CommHealth>&)> on_beat);

  // News is passed on first, and only then put in the communicators.
  void Publish(const wire::PeerExit& peer_exit);
  void Publish(const wire::CommFailure& failure);
  bool has_failed(uint64_t communicator) const;
  // Tells a new communicator the old news.
  void ReplayFailures(CommHealth& health) const;

  // A rank that was shrunk away may be on the other side of a partition, where we seem silent.
  void IgnoreReportsFrom(uint32_t job_rank) { ignored_reporters_.insert(job_rank); }

  void SendExitReport(bool exiting);

 private:
  std::vector<uint32_t> Neighbours(bool ahead) const;
  void AwaitExitReport(wire::PeerExit peer_exit);
  void Repair();
  void SendToNeighbours(const wire::ControlMessage& message);
  void TickAfter(Duration length);
  void Tick(Duration length);

  Reactor& reactor_;
  const PeerTable& peer_table_;
  ControlConnections& connections_;
  CommRegistry& registry_;
  const Duration timeout_;
  const Duration tick_;
  const Duration idle_tick_;
  std::function<void(const std::shared_ptr<CommHealth>&)> on_beat_;
  std::set<uint32_t> neighbours_;
  std::set<uint32_t> ignored_reporters_;
  std::deque<wire::CommFailure> failures_;  // The latest, also of communicators that are not ours.
};

}  // namespace hcclx::control
