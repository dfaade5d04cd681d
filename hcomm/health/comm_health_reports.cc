// What this rank tells its peers and `hcclx status`, and how it compares their calls with its own.
#include <algorithm>

#include "hcomm/health/comm_health.h"

namespace hcclx::health {

// A deep queue of later calls may have pushed a stalled one out of the history.
std::vector<Call> CommHealth::Calls() const {
  std::vector<Call> calls = history.Read();
  for (const Stall& stall : stalls_) {
    if (stall.call.is_p2p()) continue;
    if (std::ranges::find(calls, stall.call.signature, &Call::signature) == calls.end()) {
      calls.insert(calls.begin(), stall.call);
    }
  }
  return calls;
}

wire::LinkStats CommHealth::StatsOf(const LinkEntry& entry) {
  const transport::Link::Traffic& traffic = entry.link->traffic();
  wire::LinkStats stats;
  stats.set_traffic_class(static_cast<uint32_t>(entry.traffic_class));
  stats.set_peer(entry.peer);
  stats.set_transport(entry.transport);
  stats.set_payload_sent(traffic.payload_sent);
  stats.set_wire_sent(traffic.wire_sent);
  stats.set_wire_received(traffic.wire_received);
  return stats;
}

wire::Wait CommHealth::WaitOf(const Stall& stall) const {
  wire::Wait wait = stall.peer_state.wait;
  *wait.mutable_call() = ToRecord(stall.call);
  wait.set_communicator_name(membership.name);
  wait.set_seconds(Seconds(CoarseNow() - stall.since));
  if (wait.chain().empty()) {
    wait.add_chain()->set_text(DescribeStall(stall, namer()));
    wait.mutable_chain(0)->add_stalls(stall.id);
  }
  return wait;
}

wire::Report CommHealth::Report(const wire::Query& query) const {
  const std::lock_guard lock(mutex_);
  wire::Report report;
  report.set_communicator(membership.id);
  report.set_rank(membership.rank);
  report.set_closed(closed_);
  report.set_cut_short(cut_short_);
  if (state_.failure) *report.mutable_failure() = *state_.failure;
  report.set_issued(history.issued());
  report.set_barrier_release(barrier_release);
  if (const Clock::time_point entered = entered_host_barrier; entered != kNever) {
    report.set_in_host_barrier(Seconds(Clock::now() - entered));
  }

  std::vector<Call> calls = Calls();
  if (!calls.empty()) *report.mutable_last() = ToRecord(calls.back());
  const auto current = std::ranges::find_if(calls, [&](const Call& call) {
    return !call.is_p2p() && !call.skipped() &&
           call.signature.sequence > history.completed(call.traffic_class());
  });
  if (current != calls.end() && !failed_here_) *report.mutable_current() = ToRecord(*current);
  if (query.up_to() != 0) {
    std::erase_if(calls, [&](const Call& call) {
      return call.is_p2p() || call.signature.sequence > query.up_to();
    });
  }
  for (const Call& call : std::span(calls).last(std::min<size_t>(calls.size(), query.depth()))) {
    *report.add_calls() = ToRecord(call);
  }

  for (const Stall& stall : stalls_) {
    constexpr int kMostWaits = 64;
    // A peer follows only the waits of collectives.
    if (stall.call.is_p2p() && !query.everything()) continue;
    if (!stall.queued() && report.waits_size() < kMostWaits) *report.add_waits() = WaitOf(stall);
  }
  for (const LinkEntry& entry : links_) {
    if (query.everything() || entry.peer == query.from_rank()) *report.add_links() = StatsOf(entry);
  }
  if (query.everything()) {
    report.set_name(membership.name);
    report.set_size(membership.job_ranks.size());
    report.set_unchanged(Seconds(CoarseNow() - wait_stats_.active_at));
    report.set_observed_seconds(wait_stats_.observed_seconds);
    report.set_waited_seconds(wait_stats_.waited_seconds);
    report.set_waited_times(wait_stats_.waited_times);
  }
  return report;
}

std::optional<wire::Wait> CommHealth::LongestWait() const {
  const std::lock_guard lock(mutex_);
  const auto stall = std::ranges::find(stalls_, false, &Stall::queued);
  return stall == stalls_.end() ? std::nullopt : std::optional(WaitOf(*stall));
}

std::optional<wire::Wait> CommHealth::WaitAheadOf(const wire::Query& query, uint32_t rank) const {
  const Call theirs = ToCall(query.call());
  const auto matches = [&](const QueuedCall& queued) {
    const Call& own = queued.call;
    return queued.communicator == query.communicator() && queued.rank == rank &&
           own.signature.sequence == theirs.signature.sequence &&
           (!own.is_p2p() || (own.peer == query.from_rank() && own.receives != theirs.receives &&
                              own.signature.root == theirs.signature.root));
  };
  const std::lock_guard lock(mutex_);
  for (const Stall& stall : stalls_) {
    if (!stall.queued() && std::ranges::any_of(stall.queued_behind, matches)) return WaitOf(stall);
  }
  return std::nullopt;
}

bool CommHealth::Sample() {
  const std::lock_guard lock(mutex_);
  return wait_stats_.Sample(history.added() + history.endings(), CoarseNow());
}

void CommHealth::CountWait(Duration time, bool begins) {
  const std::lock_guard lock(mutex_);
  wait_stats_.waited_seconds += Seconds(time);
  if (begins) ++wait_stats_.waited_times;
}

bool CommHealth::EndsUncompared() const {
  const std::vector<Call> calls = history.Read();
  const auto last =
      std::find_if(calls.rbegin(), calls.rend(), [](const Call& call) { return !call.is_p2p(); });
  return last != calls.rend() && !last->needs_everyone();
}

std::optional<wire::Query> CommHealth::ComparisonDue() {
  const std::lock_guard lock(mutex_);
  const uint64_t issued = history.issued();
  if (state_.failure || state_.FirstFailedPeer() != nullptr || membership.job_ranks.size() == 1)
    return std::nullopt;
  if (!closed_ && (std::exchange(compared_to_, issued) == issued || !EndsUncompared()))
    return std::nullopt;
  wire::Query query;
  query.set_communicator(membership.id);
  query.set_up_to(issued + 1);
  query.set_depth(kComparedCalls);
  return query;
}

wire::MismatchReport CommHealth::MismatchReportOf(const CallMismatch& mismatch,
                                                  uint32_t peer) const {
  wire::MismatchReport mismatch_report;
  mismatch_report.set_communicator(membership.id);
  mismatch_report.mutable_job_ranks()->Add(membership.job_ranks.begin(),
                                           membership.job_ranks.end());
  mismatch_report.set_rank(membership.rank);
  mismatch_report.set_peer(peer);
  *mismatch_report.mutable_ours() = ToRecord(mismatch.ours);
  *mismatch_report.mutable_theirs() = ToRecord(mismatch.theirs);
  return mismatch_report;
}

CommHealth::Difference CommHealth::CompareCalls(std::vector<wire::Report> reports) const {
  const std::lock_guard lock(mutex_);
  if (state_.failure) return {};
  for (const ExitRecord& exited : state_.exits) {
    if (const wire::Report* report = FindReport(exited.peer_exit.reports(), membership.id)) {
      reports.emplace_back(*report).set_closed(true);
      if (!exited.peer_exit.last_error().empty()) reports.back().set_cut_short(true);
    }
  }
  const std::vector<Call> calls = Calls();
  for (const wire::Report& report : reports) {
    if (const std::optional<CallMismatch> mismatch = FindMismatch(calls, report)) {
      return {
          MismatchReportOf(*mismatch, report.rank()),
          NewFailure(HCCL_E_PARA, Describe(*mismatch, namer(), membership.rank, report.rank()))};
    }
  }
  for (const wire::Report& report : reports) {
    const uint64_t issued = history.issued();
    if (!closed_ || !report.closed() || report.issued() == issued) continue;
    if (report.issued() < issued ? report.cut_short() : cut_short_) continue;
    return {
        .failure = NewFailure(
            HCCL_E_PARA, absl::StrCat("the ranks disagree on the number of collectives: ",
                                      namer().Name(report.rank()), " ended after ", report.issued(),
                                      ", but ", namer().Name(membership.rank), " after ", issued))};
  }
  return {};
}

absl::Status CommHealth::MismatchError() const {
  const absl::Status status = error();
  return HcclCodeOf(status) == HCCL_E_PARA ? status : absl::OkStatus();
}

}  // namespace hcclx::health
