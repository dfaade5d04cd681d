// Asks peers why this rank's calls are blocked, and settles mismatches. Used on the service thread
// alone, and idle while nothing is stalled.
#pragma once

#include <atomic>
#include <set>

#include "hcomm/control/heartbeat_ring.h"

namespace hcclx::control {

class StallProber {
 public:
  StallProber(Reactor& reactor, const PeerTable& peer_table, ControlConnections& connections,
              CommRegistry& registry, HeartbeatRing& ring)
      : reactor_(reactor),
        peer_table_(peer_table),
        connections_(connections),
        registry_(registry),
        ring_(ring) {}

  // Runs the queries of all stalls, and goes on doing so until there are none.
  // Any thread may call this one.
  void WakeSoon();

  // Reports all go to the lowest rank, so that one comparison is made and not one per rank.
  void OnMessage(wire::MismatchReport mismatch_report);

  // Compares a communicator's latest calls with those of the ranks on either side, if that is due.
  // Of two neighbours, the later to ask sees what both have called.
  void CompareLastCalls(const std::shared_ptr<CommHealth>& health,
                        const std::function<void()>& done);

  // Sets a peer's messages aside for as long as they keep coming.
  void Drain(uint64_t communicator, uint32_t peer);

 private:
  void Wake();
  void ReportMismatch(const wire::MismatchReport& mismatch_report);
  void AwaitFailure(const std::shared_ptr<CommHealth>& health,
                    const CommHealth::Difference& fallback, Deadline deadline,
                    const std::function<void()>& done);
  void KeepDraining(uint64_t communicator, uint32_t peer, Clock::time_point moved_at);
  void Run(const std::shared_ptr<CommHealth>& health, const CommHealth::PeerQuery& peer_query);
  void CompareAllRanks(const wire::MismatchReport& mismatch_report, Deadline deadline);
  void FinishComparison(const wire::MismatchReport& mismatch_report, Deadline deadline,
                        const ControlConnections::Replies& replies);

  Reactor& reactor_;
  const PeerTable& peer_table_;
  ControlConnections& connections_;
  CommRegistry& registry_;
  HeartbeatRing& ring_;
  std::atomic<bool> wake_posted_{false};
  bool timer_set_ = false;
  std::set<uint64_t> comparing_;
  std::set<std::pair<uint64_t, uint32_t>> draining_;
};

}  // namespace hcclx::control
