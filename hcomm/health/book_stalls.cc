// Decides what becomes of a blocked call.
#include <algorithm>

#include "base/hash.h"
#include "base/text.h"
#include "hcomm/health/book.h"

namespace hcclx {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

// After this a rank goes by what it knows itself of a dispute or a broken link.
constexpr Duration kInquiryLimit = 1700ms;
// The time for a departed peer's last bytes, and for better news of it, to arrive.
constexpr Duration kLastWords = 100ms;
constexpr Duration kLastWordsOnNetwork = 400ms;
// How long a call from before the faulty one may stay blocked.
constexpr Duration kSpareFor = 1s;
constexpr Duration kSpareAfterDeathFor = 250ms;
constexpr Duration kLatestWarning = 60s;
// Each question moves news of the cause one rank down a chain, so they are frequent at first.
constexpr Duration kEagerFor = 5s;
constexpr Duration kEagerPause = 50ms;
constexpr Duration kPatientPause = 500ms;
// News travels round a circle in less than this, so one that lasts is not made of stale parts.
constexpr Duration kDeadlockAfter = 2s;
// A peer's oldest waits speak for the others.
constexpr int kMostQuestionsPerPeer = 4;

}  // namespace

Stall* Book::OpenStall(const Call& call, Obstacle::Kind kind, Clock::time_point since) {
  const std::lock_guard lock(mutex_);
  return &stalls_.emplace_back(Stall{
      .book = this, .id = RandomId(), .call = call, .since = since, .obstacle = {.kind = kind}});
}

void Book::CloseStall(const Stall& stall) {
  const std::lock_guard lock(mutex_);
  stalls_.remove_if([&](const Stall& other) { return &other == &stall; });
}

void Book::SetQueuedBehind(Stall& stall, std::vector<QueuedCall> calls) {
  const std::lock_guard lock(mutex_);
  stall.queued_behind = std::move(calls);
}

std::optional<wire::Wait> Book::WaitAheadOf(const wire::Question& question, uint32_t rank) const {
  const Call theirs = ToCall(question.call());
  const auto matches = [&](const QueuedCall& queued) {
    const Call& own = queued.call;
    return queued.communicator == question.communicator() && queued.rank == rank &&
           own.signature.sequence == theirs.signature.sequence &&
           (own.lane() != Lane::kMessage ||
            (own.peer == question.asker() && own.receives != theirs.receives &&
             own.signature.root == theirs.signature.root));
  };
  const std::lock_guard lock(mutex_);
  for (const Stall& stall : stalls_) {
    if (!stall.queued() && std::ranges::any_of(stall.queued_behind, matches)) return WaitOf(stall);
  }
  return std::nullopt;
}

wire::Complaint Book::ComplaintOf(const Dispute& dispute, uint32_t peer) const {
  wire::Complaint complaint;
  complaint.set_communicator(membership.id);
  complaint.mutable_job_ranks()->Add(membership.job_ranks.begin(), membership.job_ranks.end());
  complaint.set_rank(membership.rank);
  complaint.set_peer(peer);
  *complaint.mutable_ours() = ToEntry(dispute.ours);
  *complaint.mutable_theirs() = ToEntry(dispute.theirs);
  return complaint;
}

// True if the stall has just turned out to be doomed.
bool Book::Observe(Stall& stall, const Obstacle& obstacle, Clock::time_point now) {
  const Link* link = obstacle.kind == Obstacle::Kind::kQueued ? nullptr : obstacle.link;
  const uint64_t progress = link == nullptr ? tally.history.endings() : link->traffic().moved();
  const bool same = link == stall.obstacle.link && obstacle.peer == stall.obstacle.peer;
  if (!same || progress != stall.progress) {
    const bool moved = same || stall.queued();
    stall = {.book = this,
             .id = stall.id,
             .call = stall.call,
             .since = moved ? now : stall.since,
             .warned = stall.warned,
             .judged = stall.judged,
             .listed_at = stall.listed_at,
             .queued_behind = std::move(stall.queued_behind),
             .link_queues = link != nullptr && link->queues(),
             .progress = progress};
  }
  stall.obstacle = obstacle;
  stall.obstacle.link = link;
  if (stall.queued() || stall.dispute) return false;

  const Departure* departure = DepartureOf(obstacle.peer);
  if (obstacle.kind == Obstacle::Kind::kMismatch) {
    // A collective's label shows only in its digest, so a census has to find the peer's.
    const Call& call = stall.call;
    const uint32_t their_label =
        call.lane() == Lane::kMessage ? obstacle.theirs.digest : call.label;
    stall.dispute = {{obstacle.ours, obstacle.peer, call.receives, call.label},
                     {obstacle.theirs, membership.rank, !call.receives, their_label}};
  } else if (departure != nullptr) {
    if (const wire::Report* last = FindReport(departure->loss.reports(), membership.id)) {
      stall.dispute = FindDispute(Calls(), *last);
    }
  }
  if (!stall.dispute) {
    if (!stall.breakage.ok()) return false;
    if (link != nullptr) stall.breakage = link->failure();
    if (obstacle.kind == Obstacle::Kind::kRevoked) {
      stall.breakage = Error(HCCL_E_REMOTE, "the peer took its memory back");
    }
    if (stall.breakage.ok()) return false;
  }
  stall.doomed_at = CoarseNow();
  stall.asked_at = {};
  return true;
}

std::string Book::Obstruction(const Stall& stall) const {
  if (stall.queued()) return "it is queued behind an earlier call that has not run on its stream";
  if (!stall.lead.wait.trail().empty()) return Narrate(stall.lead.wait);
  return absl::StrCat(company().Name(stall.obstacle.peer), " has not answered yet");
}

std::optional<wire::Verdict> Book::Diagnose(const Stall& stall, Clock::time_point now) const {
  const uint32_t peer = stall.obstacle.peer;
  const bool broken = !stall.breakage.ok();
  const bool out_of_patience = now - stall.doomed_at > kInquiryLimit;
  if (stall.dispute) {
    if (!stall.dispute->between_two() && !out_of_patience) return std::nullopt;
    return NewVerdict(HCCL_E_PARA, Describe(*stall.dispute, company(), membership.rank, peer));
  }

  if (const Departure* departure = stall.queued() ? nullptr : DepartureOf(peer)) {
    Duration grace = stall.link_queues && !broken ? kLastWordsOnNetwork : kLastWords;
    // An unmatched receive is about to be dropped, which fails nothing else.
    if (closing && stall.call.receives && FirstCasualty() == nullptr) grace = 2 * kDrainPatience;
    if (now - std::max(departure->at, stall.since) < grace) return std::nullopt;
    return NewVerdict(HCCL_E_REMOTE, Explain(*departure));
  }
  // A member that went before this peer made the call cannot have done its part.
  if (stall.lead.absent && stall.call.needs_everyone() && !departures_.empty() &&
      stall.answered_at > departures_.front().at + kLastWords) {
    return NewVerdict(HCCL_E_REMOTE, Explain(departures_.front()));
  }

  // An answer after the break shows that the peer has neither died nor failed.
  if (broken && (stall.answered_at >= stall.doomed_at || out_of_patience)) {
    return NewVerdict(HcclCodeOf(stall.breakage),
                      absl::StrCat("the link from ", company().Name(membership.rank), " to ",
                                   company().Name(peer), " broke: ", stall.breakage.message()));
  }
  if (stall.lead.stuck && stall.call.lane() != Lane::kMessage &&
      now - stall.stuck_at > heartbeat_timeout_) {
    return NewVerdict(HCCL_E_NETWORK,
                      absl::StrCat(Obstruction(stall), ", for ", InSeconds(heartbeat_timeout_),
                                   " (HCCLX_HEARTBEAT_TIMEOUT)"));
  }

  if (stall.lead.deadlock && stall.answered_at - stall.stuck_at > kDeadlockAfter) {
    return NewVerdict(HCCL_E_TIMEOUT, absl::StrCat("deadlock: ", Obstruction(stall)));
  }

  const Duration limit = exec_timeout;
  if (now - stall.since - (stall.queued() ? kLastToTimeOut : 0s) < limit) return std::nullopt;
  if (stall.queued() && !std::ranges::all_of(stalls_, &Stall::queued)) return std::nullopt;
  return NewVerdict(HCCL_E_TIMEOUT, absl::StrCat("timed out after ", InSeconds(limit),
                                                 " (HCCL_EXEC_TIMEOUT): ", Obstruction(stall)));
}

Book::Ruling Book::Judge(Stall& stall, const Obstacle& obstacle, Clock::time_point now) {
  const std::lock_guard lock(mutex_);
  if (!Spares(stall.call)) return {.fails = true};
  Ruling ruling = {.urgent = Observe(stall, obstacle, now)};
  if (verdict_) {
    const Duration spared = FirstCasualty() == nullptr ? kSpareFor : kSpareAfterDeathFor;
    return {.fails = obstacle.final() || now - std::max(verdict_at_, stall.since) > spared};
  }
  if (stall.judged) return ruling;
  ruling.verdict = Diagnose(stall, now);
  stall.judged = ruling.verdict.has_value();
  if (stall.judged) {
    const uint64_t sequence = stall.call.signature.sequence;
    if (sequence != 0) ruling.verdict->set_from_sequence(sequence);
  } else if (!stall.warned && !stall.queued() && !stall.lead.wait.trail().empty() &&
             now - stall.since > std::min(exec_timeout.load() / 3, kLatestWarning)) {
    stall.warned = true;
    ruling.warning =
        absl::StrCat(Describe(stall.call), " on communicator ", Quoted(membership.name),
                     " has waited ", InSeconds(now - stall.since), ": ", Obstruction(stall));
  }
  return ruling;
}

bool Book::CollectErrands(std::vector<Errand>& errands) {
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = CoarseNow();
  std::map<std::pair<uint32_t, Obstacle::Kind>, int> waits;
  for (Stall& stall : stalls_) {
    if (stall.call.lane() == Lane::kMessage &&
        ++waits[{stall.obstacle.peer, stall.obstacle.kind}] > kMostQuestionsPerPeer)
      continue;
    const bool eager = now - std::max(stall.since, stall.doomed_at) < kEagerFor;
    if (verdict_ || stall.queued() || (stall.asking && !stall.dispute) ||
        now - stall.asked_at < (eager ? kEagerPause : kPatientPause)) {
      continue;
    }
    if (stall.dispute ? stall.dispute->between_two()
                      : DepartureOf(stall.obstacle.peer) != nullptr) {
      continue;
    }
    stall.asked_at = now;
    Errand& errand = errands.emplace_back(Errand{stall.id, stall.obstacle.peer});
    if (stall.dispute) {
      errand.complaint = ComplaintOf(*stall.dispute, errand.peer);
    } else {
      stall.asking = true;
      errand.question.set_communicator(membership.id);
      errand.question.set_asker(membership.rank);
      errand.question.set_up_to(stall.call.signature.sequence);
      errand.question.set_depth(kComparedCalls);
      *errand.question.mutable_call() = ToEntry(stall.call);
      errand.question.set_link_is_full(stall.call.lane() == Lane::kMessage &&
                                       stall.obstacle.kind == Obstacle::Kind::kSending);
    }
  }
  return !stalls_.empty();
}

bool Book::Conclude(const Errand& errand, const wire::Answer* answer) {
  if (answer != nullptr) Accept(errand.peer, *answer);
  const std::lock_guard lock(mutex_);
  const auto stall = std::ranges::find(stalls_, errand.stall, &Stall::id);
  if (stall == stalls_.end() || !stall->asking || stall->obstacle.peer != errand.peer) return false;
  stall->asking = false;

  Standpoint here = {*stall, company(), membership.id, membership.rank};
  for (const LinkEntry& entry : links_) {
    if (entry.peer == errand.peer && entry.lane == stall->call.lane()) here.flow = FlowOf(entry);
  }
  const bool was_stuck = stall->lead.stuck || stall->lead.deadlock;
  stall->lead = FollowLead(here, answer);
  if (!was_stuck) stall->stuck_at = CoarseNow();
  if (answer == nullptr) return false;
  stall->answered_at = stall->asked_at;

  const wire::Report* theirs = FindReport(answer->reports(), membership.id);
  if (theirs == nullptr || stall->dispute) return false;
  stall->dispute = FindDispute(Calls(), *theirs);
  if (!stall->dispute) return false;
  stall->doomed_at = CoarseNow();
  stall->asked_at = {};
  return true;
}

}  // namespace hcclx
