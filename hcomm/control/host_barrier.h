// HcclxHostBarrier. Rank 0 of the communicator keeps the list of who is there. A rank that runs out
// of time withdraws from it, so a failed barrier counts for nobody. Used on the service thread
// alone.
//
// Rank 0 numbers its releases. It may exit before a slow rank's has arrived, so a waiter also goes
// on if another rank has had a later release than its own last: no barrier ends without it.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "hcomm/control/heartbeat_ring.h"

namespace hcclx::control {

class HostBarriers {
 public:
  using Done = std::function<void(absl::Status)>;

  HostBarriers(Reactor& reactor, ControlConnections& connections, HeartbeatRing& ring)
      : reactor_(reactor), connections_(connections), ring_(ring) {}

  void Enter(std::shared_ptr<CommHealth> health, Duration timeout, Done done);
  void OnMessage(uint32_t from, const wire::BarrierMessage& barrier);

 private:
  struct Waiter {
    std::shared_ptr<CommHealth> health;
    Duration timeout;
    Done done;
    Clock::time_point since = Clock::now();
    std::optional<Clock::time_point> withdrawn_at;
    bool asking = false;
  };
  // `arrived` and `withdrew` are values of a logical clock.
  struct Arrival {
    uint32_t job_rank;
    uint64_t ticket;
    uint64_t arrived;
    uint64_t withdrew = 0;
  };
  struct BarrierState {
    std::map<uint32_t, Arrival> arrivals;  // Each rank's latest.
    uint32_t present = 0;
  };

  void SendToRoot(uint64_t ticket, wire::BarrierMessage::Kind kind);
  void Check(uint64_t ticket);
  void WatchNext(uint64_t ticket);
  // True if the report shows that the barrier has ended, as the wait then has.
  bool ReleaseBy(uint64_t ticket, const wire::Report* report);
  void Release(uint64_t ticket, uint64_t release);
  void Fail(uint64_t ticket, const std::string& who_is_missing);
  void Finish(uint64_t ticket, absl::Status status);
  void Arrive(uint32_t from, const wire::BarrierMessage& barrier);
  void Withdraw(uint32_t from, const wire::BarrierMessage& barrier);

  Reactor& reactor_;
  ControlConnections& connections_;
  HeartbeatRing& ring_;
  std::map<uint64_t, Waiter> waiters_;       // By ticket.
  std::map<uint64_t, BarrierState> states_;  // By communicator.
  // Communicators of which this rank gave up a barrier that may yet have ended.
  std::set<uint64_t> out_of_step_;
  uint64_t time_ = 0;
};

}  // namespace hcclx::control
