#include "hcomm/control/stall_prober.h"

#include <algorithm>

#include "base/backoff.h"

namespace hcclx::control {
namespace {

using std::chrono_literals::operator""ms;

constexpr Duration kPause = 100ms;
constexpr Duration kReplyWithin = 1000ms;
// A comparison waits this long for enough ranks to make the mismatched call.
constexpr Duration kComparisonLimit = 900ms;
constexpr Duration kComparisonRound = 300ms;
constexpr Duration kComparisonPause = 30ms;
// Longer than a blocked sender sleeps.
constexpr Duration kDrainWhileQuietFor = 20ms;

}  // namespace

void StallProber::WakeSoon() {
  if (wake_posted_.exchange(true)) return;
  reactor_.Post([this] {
    wake_posted_ = false;
    Wake();
  });
}

void StallProber::Wake() {
  bool stalled = false;
  for (const auto& [id, health] : registry_.open()) {
    std::vector<CommHealth::PeerQuery> peer_queries;
    stalled |= health->CollectQueries(peer_queries);
    for (const CommHealth::PeerQuery& peer_query : peer_queries) Run(health, peer_query);
  }
  if (!stalled || std::exchange(timer_set_, true)) return;
  reactor_.After(Backoff::Stretch(kPause), [this] {
    timer_set_ = false;
    Wake();
  });
}

void StallProber::Run(const std::shared_ptr<CommHealth>& health,
                      const CommHealth::PeerQuery& peer_query) {
  const std::vector<uint32_t>& job_ranks = health->membership.job_ranks;
  if (peer_query.mismatch_report) return ReportMismatch(*peer_query.mismatch_report);
  connections_.Ask(
      {&job_ranks[peer_query.peer], 1}, peer_query.query, Backoff::Stretch(kReplyWithin),
      [this, health, peer_query](const ControlConnections::Replies& replies) {
        const wire::Reply* reply = replies.empty() ? nullptr : &replies.begin()->second;
        if (health->OnReply(peer_query, reply)) Wake();
      });
}

void StallProber::ReportMismatch(const wire::MismatchReport& mismatch_report) {
  const auto coordinator = std::ranges::find_if(
      mismatch_report.job_ranks(), [&](uint32_t rank) { return !connections_.lost(rank); });
  wire::ControlMessage message;
  *message.mutable_mismatch_report() = mismatch_report;
  if (coordinator == mismatch_report.job_ranks().end()) return;
  const size_t size = mismatch_report.job_ranks_size();
  if (ControlConnections::IsLarge(size)) message.mutable_mismatch_report()->clear_job_ranks();
  connections_.SendAmong(size, *coordinator, message);
}

void StallProber::CompareLastCalls(const std::shared_ptr<CommHealth>& health,
                                   const std::function<void()>& done) {
  const std::optional<wire::Query> query = health->ComparisonDue();
  if (!query) return done();
  const Membership& membership = health->membership;
  const size_t size = membership.job_ranks.size();
  std::vector neighbours = {membership.job_ranks[(membership.rank + 1) % size]};
  if (size > 2) neighbours.push_back(membership.job_ranks[(membership.rank + size - 1) % size]);
  connections_.Ask(
      neighbours, *query, kReplyWithin,
      [this, health, done, neighbours](const ControlConnections::Replies& replies) {
        std::vector<wire::Report> reports;
        for (const auto& [rank, reply] : replies) {
          for (const wire::Report& report : reply.reports()) {
            if (report.has_failure()) health->Accept(report.failure());
            reports.push_back(report);
          }
        }
        // The exit report of a neighbour that has just left may still be on its way round the ring.
        const bool awaits_exit_report = std::ranges::any_of(neighbours, [&](uint32_t rank) {
          return connections_.lost(rank) &&
                 connections_.ExitOf(rank)->kind() == wire::PeerExit::ENDED;
        });
        reactor_.After(awaits_exit_report ? kPause : Duration(), [this, health, done, reports] {
          ring_.ReplayFailures(*health);
          const CommHealth::Difference difference = health->CompareCalls(reports);
          if (!difference.failure) return done();
          const Duration wait = kComparisonLimit + kComparisonRound;
          AwaitFailure(health, difference, After(difference.mismatch_report ? wait : 0ms), done);
        });
      });
}

void StallProber::AwaitFailure(const std::shared_ptr<CommHealth>& health,
                               const CommHealth::Difference& fallback, Deadline deadline,
                               const std::function<void()>& done) {
  if (!ring_.has_failed(health->membership.id) && Clock::now() < deadline) {
    // Again and again, because the rank that compares may leave before it has finished.
    if (fallback.mismatch_report) ReportMismatch(*fallback.mismatch_report);
    return reactor_.After(kComparisonPause,
                          [=, this] { AwaitFailure(health, fallback, deadline, done); });
  }
  ring_.Publish(*fallback.failure);
  done();
}

void StallProber::Drain(uint64_t communicator, uint32_t peer) {
  if (draining_.emplace(communicator, peer).second) KeepDraining(communicator, peer, Clock::now());
}

void StallProber::KeepDraining(uint64_t communicator, uint32_t peer, Clock::time_point moved_at) {
  CommHealth* health = registry_.Find(communicator);
  const bool moved = health != nullptr && health->Drain(peer);
  if (moved) moved_at = Clock::now();
  if (Clock::now() - moved_at > kDrainWhileQuietFor) {
    draining_.erase({communicator, peer});
    return;
  }
  reactor_.After(moved ? Duration() : 1ms,
                 [=, this] { KeepDraining(communicator, peer, moved_at); });
}

void StallProber::OnMessage(wire::MismatchReport mismatch_report) {
  const uint64_t communicator = mismatch_report.communicator();
  if (ring_.has_failed(communicator) || comparing_.contains(communicator)) return;
  if (mismatch_report.job_ranks().empty()) {
    const CommHealth* health = registry_.Find(communicator);
    if (health == nullptr) return;  // The reporter will go by what it knows itself.
    const std::vector<uint32_t>& job_ranks = health->membership.job_ranks;
    mismatch_report.mutable_job_ranks()->Add(job_ranks.begin(), job_ranks.end());
  }
  const auto in_job = [&](uint32_t rank) { return rank < peer_table_.members.size(); };
  if (!std::ranges::all_of(mismatch_report.job_ranks(), in_job)) return;
  comparing_.insert(communicator);
  CompareAllRanks(mismatch_report, After(kComparisonLimit));
}

void StallProber::CompareAllRanks(const wire::MismatchReport& mismatch_report, Deadline deadline) {
  wire::Query query;
  query.set_communicator(mismatch_report.communicator());
  query.set_up_to(std::min(mismatch_report.ours().sequence(), mismatch_report.theirs().sequence()));
  query.set_depth(health::History::kCapacity);
  connections_.Ask(health::SpanOf(mismatch_report.job_ranks()), query, kComparisonRound,
                   [this, mismatch_report, deadline](const ControlConnections::Replies& replies) {
                     FinishComparison(mismatch_report, deadline, replies);
                   });
}

void StallProber::FinishComparison(const wire::MismatchReport& mismatch_report, Deadline deadline,
                                   const ControlConnections::Replies& replies) {
  const uint64_t communicator = mismatch_report.communicator();
  const health::CallMismatch mismatch = {health::ToCall(mismatch_report.ours()),
                                         health::ToCall(mismatch_report.theirs())};
  health::CallComparison comparison;
  comparison.Add(mismatch_report.rank(), mismatch.ours);
  comparison.Add(mismatch_report.peer(), mismatch.theirs);
  for (const auto& [rank, reply] : replies) {
    if (const wire::Report* report = health::FindReport(reply.reports(), communicator))
      comparison.Add(*report);
  }
  for (const auto& [rank, peer_exit] : connections_.peer_exits()) {
    if (const wire::Report* report = health::FindReport(peer_exit.reports(), communicator))
      comparison.Add(*report);
  }

  const health::RankNamer namer = {peer_table_, health::SpanOf(mismatch_report.job_ranks())};
  const std::optional<health::CallComparison::Finding> finding = comparison.Find(namer);
  if (finding && !finding->certain && Clock::now() < deadline) {
    return reactor_.After(kComparisonPause, [this, mismatch_report, deadline] {
      CompareAllRanks(mismatch_report, deadline);
    });
  }
  wire::CommFailure failure;
  failure.set_communicator(communicator);
  failure.set_code(HCCL_E_PARA);
  failure.set_text(finding
                       ? finding->text
                       : Describe(mismatch, namer, mismatch_report.rank(), mismatch_report.peer()));
  failure.set_from_sequence(finding ? finding->sequence : mismatch_report.ours().sequence());
  comparing_.erase(communicator);
  ring_.Publish(failure);
}

}  // namespace hcclx::control
