// What one rank of one communicator has done and what has gone wrong. Calls report here, and the
// service thread answers its peers from it.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/lifetime.h"
#include "hcomm/fault/fault_injector.h"
#include "hcomm/health/diagnosis.h"
#include "hcomm/health/history.h"
#include "hcomm/health/wait_stats.h"

namespace hcclx::health {

struct Membership {
  uint64_t id = 0;  // The same on every member, and unique in the job.
  std::string name;
  std::vector<uint32_t> job_ranks;  // Each member's index in the peer table.
  uint32_t rank = 0;
};

// Any thread may call any of these.
class CommHealth {
 public:
  // How many calls ranks compare.
  static constexpr uint32_t kComparedCalls = 16;

  // What the control service provides. It outlives every use of this object.
  struct Service {
    const bootstrap::PeerTable& peer_table;
    Duration heartbeat_timeout;
    fault::FaultInjector& fault_injector;
    std::function<void(const wire::CommFailure&)> announce;  // To every member, this one included.
    std::function<void()> probe;                             // There are queries to collect.
  };

  // What the service is to send for a stall: a mismatch report if there is one, or else the query.
  struct PeerQuery {
    uint64_t stall;
    uint32_t peer;
    wire::Query query;
    std::optional<wire::MismatchReport> mismatch_report;
  };

  CommHealth(Service service, Membership members, Duration timeout);

  RankNamer namer() const { return state_.namer; }
  int32_t device() const { return service_.peer_table.self().device; }

  // Failure state (comm_health.cc). A failure is first known (error), and then ends a call of this
  // rank (failed_here). Only then are new calls refused.

  // True once a call of this rank has failed or it has aborted.
  bool failed_here() const { return failed_here_.load(std::memory_order_relaxed); }
  // While false, no call needs to ask MayRun.
  bool needs_check() const { return needs_check_.load(std::memory_order_relaxed); }
  // An error if the call must fail; false while an injected fault holds it back.
  absl::StatusOr<bool> MayRun(const Call& call);
  // The diagnosis, or ok. It may be known before any call of this rank has failed.
  absl::Status error() const;
  // This rank gives up, for a cause of its own, and tells the others. Does not wait.
  void Fail(absl::Status cause);
  // Gives the error with which the call ends. The first is logged.
  absl::Status FailCall(const Call& call);
  // News from the service. The first failure stands.
  void Accept(const wire::CommFailure& failure);
  void Accept(const wire::PeerExit& peer_exit);
  void Accept(uint32_t rank, const wire::Reply& reply);
  // A failure that blames the first member to have gone, if any has.
  std::optional<wire::CommFailure> FailureOfExitedPeer() const;
  // Calls that still run fail. A program that an error has `cut_short` may have made fewer calls.
  void Close(bool cut_short);
  bool closed() const;

  // The link stays valid until Close. Only its traffic() is read.
  void AddLink(TrafficClass traffic_class, uint32_t peer, const char* transport,
               const transport::Link& link);
  // How the service thread sets a peer's messages aside, when they fill the link. True if it did.
  void SetDrain(std::function<bool(uint32_t peer)> drain);
  bool Drain(uint32_t peer);

  // Stall tracking (comm_health_stalls.cc). The first four are for the thread that runs the call.

  Stall* OpenStall(const Call& call, const WaitReason& reason, Clock::time_point since);
  void CloseStall(const Stall& stall);
  void SetQueuedBehind(Stall& stall, std::vector<QueuedCall> calls);
  // An error is the diagnosis, with which it must end.
  absl::Status CheckStall(Stall& stall, const WaitReason& reason, Clock::time_point blocked_at);
  // False if there are no stalls.
  bool CollectQueries(std::vector<PeerQuery>& queries);
  // `reply` is null if the peer gave none. True if it revealed a mismatch.
  bool OnReply(const PeerQuery& query, const wire::Reply* reply);

  // Reports to peers, and comparing them with this rank's calls (comm_health_reports.cc).

  wire::Report Report(const wire::Query& query) const;
  std::optional<wire::Wait> LongestWait() const;
  // The wait of a call behind which the match of the asker's is queued. `rank` is this one there.
  std::optional<wire::Wait> WaitAheadOf(const wire::Query& query, uint32_t rank) const;
  // Call every few seconds. True if a call has begun or ended since the last sample.
  bool Sample();
  void CountWait(Duration time, bool begins);
  // A collective that needs every rank compares all calls before it. True if none has checked the
  // last.
  bool EndsUncompared() const;
  // What to ask the ranks on either side, if that is due. Each call is due once, and all at the
  // end.
  std::optional<wire::Query> ComparisonDue();
  struct Difference {
    std::optional<wire::MismatchReport> mismatch_report;
    std::optional<wire::CommFailure> failure;  // Beside a report, in case no better one comes.
  };
  // Compares the calls of those that answered or have left.
  Difference CompareCalls(std::vector<wire::Report> reports) const;
  // The error, if it is that the ranks' calls differed.
  absl::Status MismatchError() const;

  History history;
  const Membership membership;
  std::atomic<Duration> exec_timeout;
  std::atomic<bool> closing{false};  // The program is destroying it, and waits for queued calls.
  std::atomic<Clock::time_point> entered_host_barrier{kNever};
  std::atomic<uint64_t> barrier_release{0};  // See host_barrier.h.

 private:
  struct LinkEntry {
    TrafficClass traffic_class;
    uint32_t peer;
    const char* transport;
    const transport::Link* link;
  };

  // All these need the mutex.
  void SetFailure(const wire::CommFailure& failure);
  wire::CommFailure NewFailure(HcclResult code, absl::string_view text) const;
  bool MayFinish(const Call& call) const;
  std::vector<Call> Calls() const;
  static wire::LinkStats StatsOf(const LinkEntry& entry);
  wire::Wait WaitOf(const Stall& stall) const;
  wire::MismatchReport MismatchReportOf(const CallMismatch& mismatch, uint32_t peer) const;
  bool UpdateStall(Stall& stall, const WaitReason& reason, Clock::time_point now);

  std::atomic<bool> needs_check_;
  std::atomic<bool> failed_here_{false};
  const Service service_;
  const uint32_t generation_ = ForkGeneration();

  mutable std::mutex mutex_;
  bool closed_ = false;
  bool cut_short_ = false;
  FailureState state_;
  std::vector<LinkEntry> links_;
  std::list<Stall> stalls_;
  WaitStats wait_stats_;
  uint64_t compared_to_ = 0;

  std::mutex drain_mutex_;  // Taken before the other.
  std::function<bool(uint32_t)> drain_;
};

}  // namespace hcclx::health
