// HcclxCommShrink: the survivors agree on who is left, by single-decree Paxos. Used on the service
// thread alone. Ranks are job ranks.
//
// A rank that shrinks follows the last leader that it heard, and leads when none has spoken for a
// while. A leader collects promises (Prepare), proposes the survivors that an earlier ballot had
// accepted or else its own voters (Propose), and sends everyone the decision (Decide).
// - A quorum is a majority of the ranks that may be alive, so only one side of a partition has one.
// - A decision never changes, and a rank that is not in it fails to shrink.
// - A rank in HcclxCommGrow votes with the larger job that it has joined. The decision names that
//   job only if every member has voted with it. Otherwise it is that of a shrink.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "hcomm/control/heartbeat_ring.h"

namespace hcclx::control {

class Shrinker {
 public:
  // The survivors, or none if they go on in the grown job.
  using Result = absl::StatusOr<std::optional<Membership>>;
  using Done = std::function<void(Result)>;

  Shrinker(Reactor& reactor, const PeerTable& peer_table, ControlConnections& connections,
           CommRegistry& registry, HeartbeatRing& ring)
      : reactor_(reactor),
        peer_table_(peer_table),
        connections_(connections),
        registry_(registry),
        ring_(ring) {}

  // `grown_job` is zero unless this rank is ready to go on in that job.
  void Begin(std::shared_ptr<CommHealth> health, Duration timeout, uint64_t grown_job, Done done);
  wire::Vote Vote(uint32_t from, const wire::Ballot& ballot);
  void Decide(const wire::Ballot& decision);

 private:
  // This rank's call of HcclxCommShrink.
  struct Request {
    std::shared_ptr<CommHealth> health;
    Deadline deadline;
    uint64_t grown_job;
    Done done;
    Clock::time_point no_leader_since = Clock::now();
    bool leading = false;
    bool asking = false;
  };
  struct State {
    wire::Vote vote;
    uint32_t leader = 0;
    Clock::time_point led_at;
    std::shared_ptr<Request> request;
  };

  void Step(const std::shared_ptr<Request>& request);
  void Prepare(const std::shared_ptr<Request>& request);
  void Propose(const std::shared_ptr<Request>& request, wire::Ballot ballot, bool deadline_passed,
               const ControlConnections::Replies& promises);
  void Poll(const std::shared_ptr<Request>& request, std::span<const uint32_t> ranks,
            const wire::Ballot& ballot,
            const std::function<void(const ControlConnections::Replies&)>& next);
  void Finish(uint64_t communicator, const std::string& failure);

  Reactor& reactor_;
  const PeerTable& peer_table_;
  ControlConnections& connections_;
  CommRegistry& registry_;
  HeartbeatRing& ring_;
  std::map<uint64_t, State> states_;  // By communicator.
};

}  // namespace hcclx::control
