// The state behind a ledger, which the node shares. A node must never hold a ledger itself: it
// could end up dropping the last reference to itself.
#pragma once

#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "hcomm/health/ledger.h"
#include "hcomm/health/stall.h"

namespace hcclx {

// Any thread may call any of these.
class Book {
 public:
  // A call that waits for no peer outlasts the limit by this much, so that a better diagnosis wins.
  static constexpr Duration kLastToTimeOut = std::chrono::seconds(2);
  // How many calls ranks compare.
  static constexpr uint32_t kComparedCalls = 16;

  struct Ruling {
    bool fails = false;
    bool urgent = false;  // The node has something to find out at once.
    std::optional<wire::Verdict> verdict;
    std::string warning;
  };

  // What the node is to do for a stall: complain if it can, or else ask the peer.
  struct Errand {
    uint64_t stall;
    uint32_t peer;
    wire::Question question;
    std::optional<wire::Complaint> complaint;
  };

  Book(const Roster& roster, Membership members, Duration exec_limit, Duration heartbeat_timeout);

  Company company() const { return {roster_, membership.job_ranks}; }
  int32_t device() const { return roster_.self().device; }

  void AddLink(Lane lane, uint32_t peer, const char* transport, const Link& link);
  // False if it was closed already.
  bool Close();
  bool closed() const;

  // The first verdict stands.
  void Accept(const wire::Verdict& verdict);
  void Accept(const wire::Loss& loss);
  // Notes what a member's report says of its fate and the communicator's.
  void Accept(uint32_t rank, const wire::Answer& answer);
  // What to tell the others, unless they have been told.
  std::optional<wire::Verdict> GiveUp(absl::Status cause);
  // A verdict that blames the first member to have gone, if any has.
  std::optional<wire::Verdict> BlameDeparted() const;

  bool Forbids(const Call& call) const;
  // True for the first call that fails, unless it only ran into Close.
  bool Condemn(const Call& call);
  absl::Status error() const;

  void SetDrain(std::function<bool(uint32_t peer)> drain);
  bool Drain(uint32_t peer);

  // A collective that needs every rank compares all calls before it. True if the latest is another.
  bool EndsUncompared() const;
  // What to ask the ranks on either side, if that is due. Each call is due once, and all at the
  // end.
  std::optional<wire::Question> ComparisonDue();
  // Compares the calls of those that answered or have left. What differs is one or the other.
  struct Difference {
    std::optional<wire::Complaint> complaint;
    std::optional<wire::Verdict> verdict;  // For a complaint, in case no better one comes.
  };
  Difference CompareCalls(std::vector<wire::Report> reports) const;
  // The error, if it is that the ranks' calls differed.
  absl::Status Disagreement() const;

  // Call every few seconds. True if a call has begun or ended since the last sample.
  bool Sample();
  void CountWait(Duration time, bool begins);
  wire::Report Report(const wire::Question& question) const;
  std::optional<wire::Wait> LongestWait() const;

  // The rest is in book_stalls.cc.
  Stall* OpenStall(const Call& call, Obstacle::Kind kind, Clock::time_point since);
  void CloseStall(const Stall& stall);
  void SetQueuedBehind(Stall& stall, std::vector<QueuedCall> calls);
  // The wait of a call behind which the match of the asker's is queued. `rank` is this one there.
  std::optional<wire::Wait> WaitAheadOf(const wire::Question& question, uint32_t rank) const;
  // By the thread that runs the call, which was blocked at `now`.
  Ruling Judge(Stall& stall, const Obstacle& obstacle, Clock::time_point now);
  // False if there are no stalls.
  bool CollectErrands(std::vector<Errand>& errands);
  // True if that revealed a dispute.
  bool Conclude(const Errand& errand, const wire::Answer* answer);

  Tally tally;
  const Membership membership;
  std::atomic<Duration> exec_timeout;
  std::atomic<bool> closing{false};
  std::atomic<Clock::time_point> entered_host_barrier{kNever};

 private:
  struct LinkEntry {
    Lane lane;
    uint32_t peer;
    const char* transport;
    const Link* link;
  };
  struct Departure {
    uint32_t rank;
    wire::Loss loss;
    Clock::time_point at;
  };

  // All these need the mutex.
  void Settle(const wire::Verdict& verdict);
  void Depart(uint32_t rank, const wire::Loss& loss);
  const Departure* DepartureOf(uint32_t rank) const;
  const Departure* FirstCasualty() const;
  std::string Explain(const Departure& departure) const;
  wire::Verdict NewVerdict(HcclResult code, const std::string& text) const;
  bool Spares(const Call& call) const;
  std::vector<Call> Calls() const;
  wire::Flow FlowOf(const LinkEntry& entry) const;
  wire::Wait WaitOf(const Stall& stall) const;
  wire::Complaint ComplaintOf(const Dispute& dispute, uint32_t peer) const;
  bool Observe(Stall& stall, const Obstacle& obstacle, Clock::time_point now);
  std::optional<wire::Verdict> Diagnose(const Stall& stall, Clock::time_point now) const;
  std::string Obstruction(const Stall& stall) const;

  const Roster& roster_;
  const Duration heartbeat_timeout_;

  mutable std::mutex mutex_;
  bool closed_ = false;
  std::vector<LinkEntry> links_;
  std::list<Stall> stalls_;
  std::vector<Departure> departures_;  // In the order learnt.
  std::optional<wire::Verdict> verdict_;
  Clock::time_point verdict_at_;
  absl::Status own_cause_;  // Replaces the verdict's wording, which is meant for the others.
  std::optional<Call> failed_call_;

  uint64_t compared_to_ = 0;

  std::mutex drain_mutex_;  // Taken before the other.
  std::function<bool(uint32_t)> drain_;

  uint64_t activity_ = 0;
  Clock::time_point active_at_ = CoarseNow();
  Clock::time_point sampled_at_ = active_at_;
  double observed_seconds_ = 0;
  double waited_seconds_ = 0;
  double waited_times_ = 0;
};

}  // namespace hcclx
