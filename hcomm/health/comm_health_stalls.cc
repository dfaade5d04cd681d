// Keeps what is known of each blocked call up to date, and acts on its diagnosis.
#include <algorithm>
#include <map>

#include "base/hash.h"
#include "base/log.h"
#include "base/text.h"
#include "hcomm/health/comm_health.h"

namespace hcclx::health {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

// How long a call from before the faulty one may stay blocked.
constexpr Duration kFinishWithin = 1s;
constexpr Duration kFinishAfterDeathWithin = 250ms;
constexpr Duration kLatestWarning = 60s;
// Each query moves news of the cause one rank down a chain, so they are frequent at first.
constexpr Duration kEagerFor = 5s;
constexpr Duration kEagerPause = 50ms;
constexpr Duration kPatientPause = 500ms;
// A peer's oldest waits speak for the others.
constexpr int kMostQueriesPerPeer = 4;

}  // namespace

Stall* CommHealth::OpenStall(const Call& call, const WaitReason& reason, Clock::time_point since) {
  const std::lock_guard lock(mutex_);
  service_.probe();
  Stall& stall = stalls_.emplace_back();
  stall.health = this;
  stall.id = RandomId();
  stall.call = call;
  stall.since = since;
  stall.wait_reason.kind = reason.kind;
  stall.wait_reason.peer = reason.peer;
  return &stall;
}

void CommHealth::CloseStall(const Stall& stall) {
  const std::lock_guard lock(mutex_);
  stalls_.remove_if([&](const Stall& other) { return &other == &stall; });
}

void CommHealth::SetQueuedBehind(Stall& stall, std::vector<QueuedCall> calls) {
  const std::lock_guard lock(mutex_);
  stall.queued_behind = std::move(calls);
}

// True if the stall has just turned out to be a mismatch or a broken link.
bool CommHealth::UpdateStall(Stall& stall, const WaitReason& reason, Clock::time_point now) {
  const transport::Link* link = reason.kind == WaitReason::Kind::kQueued ? nullptr : reason.link;
  const uint64_t progress = link == nullptr ? history.endings() : link->traffic().moved();
  const bool same = link == stall.wait_reason.link && reason.peer == stall.wait_reason.peer;
  if (!same || progress != stall.progress) {
    if (same || stall.queued()) stall.since = now;
    static_cast<LinkFindings&>(stall) = LinkFindings();
    stall.link_is_socket = link != nullptr && link->needs_polling();
    stall.progress = progress;
  }
  stall.wait_reason = reason;
  stall.wait_reason.link = link;
  if (stall.queued() || stall.mismatch) return false;

  const ExitRecord* exited = state_.ExitOf(reason.peer);
  if (reason.kind == WaitReason::Kind::kMismatch) {
    // A collective's label shows only in its digest, so a comparison has to find the peer's.
    const Call& call = stall.call;
    const uint32_t their_label = call.is_p2p() ? reason.theirs.digest : call.label;
    stall.mismatch = {{reason.ours, reason.peer, call.receives, call.label},
                      {reason.theirs, membership.rank, !call.receives, their_label}};
    // A message has no algorithm: the field tells a request to send from a clear to send.
    if (call.is_p2p())
      stall.mismatch->ours.signature.algorithm = stall.mismatch->theirs.signature.algorithm = 0;
  } else if (exited != nullptr) {
    if (const wire::Report* last = FindReport(exited->peer_exit.reports(), membership.id)) {
      stall.mismatch = FindMismatch(Calls(), *last);
    }
  }
  if (!stall.mismatch) {
    if (!stall.link_error.ok()) return false;
    if (link != nullptr) stall.link_error = link->failure();
    if (reason.kind == WaitReason::Kind::kRevoked) {
      stall.link_error = Error(HCCL_E_REMOTE, "the peer took its memory back");
    }
    if (stall.link_error.ok()) return false;
  }
  stall.fault_at = CoarseNow();
  stall.asked_at = {};
  return true;
}

absl::Status CommHealth::CheckStall(Stall& stall, const WaitReason& reason,
                                    Clock::time_point blocked_at) {
  std::unique_lock lock(mutex_);
  bool fails = !MayFinish(stall.call);
  if (!fails && UpdateStall(stall, reason, blocked_at)) service_.probe();
  if (state_.failure) {
    const Duration limit =
        state_.FirstFailedPeer() == nullptr ? kFinishWithin : kFinishAfterDeathWithin;
    fails = fails || reason.final() || blocked_at - std::max(state_.failed_at, stall.since) > limit;
  }
  if (fails) {
    lock.unlock();
    return FailCall(stall.call);
  }
  if (state_.failure || stall.diagnosed) return absl::OkStatus();

  const absl::Status diagnosis =
      Diagnose({stall, state_, membership.rank, exec_timeout, service_.heartbeat_timeout, closing,
                !std::ranges::all_of(stalls_, &Stall::queued)},
               blocked_at);
  stall.diagnosed = !diagnosis.ok();
  if (stall.diagnosed) {
    wire::CommFailure failure = NewFailure(HcclCodeOf(diagnosis), diagnosis.message());
    if (!stall.call.is_p2p()) failure.set_from_sequence(stall.call.signature.sequence);
    // It comes back through Accept, and the next MayRun fails the call. So the others learn the
    // cause even if the program reacts by aborting.
    service_.announce(failure);
  } else if (!stall.warned && !stall.queued() && !stall.peer_state.wait.chain().empty() &&
             blocked_at - stall.since > std::min(exec_timeout.load() / 3, kLatestWarning)) {
    stall.warned = true;
    const std::string text = absl::StrCat(
        Describe(stall.call), " on communicator ", Quoted(membership.name), " has waited ",
        InSeconds(blocked_at - stall.since), ": ", DescribeStall(stall, namer()));
    lock.unlock();
    Log(LogLevel::kAlways, "warning: ", text);
  }
  return absl::OkStatus();
}

bool CommHealth::CollectQueries(std::vector<PeerQuery>& queries) {
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = CoarseNow();
  std::map<std::pair<uint32_t, WaitReason::Kind>, int> waits;
  for (Stall& stall : stalls_) {
    if (stall.call.is_p2p() &&
        ++waits[{stall.wait_reason.peer, stall.wait_reason.kind}] > kMostQueriesPerPeer)
      continue;
    const bool eager = now - std::max(stall.since, stall.fault_at) < kEagerFor;
    if (state_.failure || stall.queued() || (stall.asking && !stall.mismatch) ||
        now - stall.asked_at < (eager ? kEagerPause : kPatientPause)) {
      continue;
    }
    if (stall.mismatch ? stall.mismatch->between_two()
                       : state_.ExitOf(stall.wait_reason.peer) != nullptr) {
      continue;
    }
    stall.asked_at = now;
    PeerQuery& peer_query = queries.emplace_back(PeerQuery{stall.id, stall.wait_reason.peer});
    if (stall.mismatch) {
      peer_query.mismatch_report = MismatchReportOf(*stall.mismatch, peer_query.peer);
    } else {
      stall.asking = true;
      peer_query.query.set_communicator(membership.id);
      peer_query.query.set_from_rank(membership.rank);
      peer_query.query.set_up_to(stall.call.signature.sequence);
      peer_query.query.set_depth(kComparedCalls);
      *peer_query.query.mutable_call() = ToRecord(stall.call);
      peer_query.query.set_link_is_full(stall.call.is_p2p() &&
                                        stall.wait_reason.kind == WaitReason::Kind::kSending);
    }
  }
  return !stalls_.empty();
}

bool CommHealth::OnReply(const PeerQuery& query, const wire::Reply* reply) {
  if (reply != nullptr) Accept(query.peer, *reply);
  const std::lock_guard lock(mutex_);
  const auto stall = std::ranges::find(stalls_, query.stall, &Stall::id);
  if (stall == stalls_.end() || !stall->asking || stall->wait_reason.peer != query.peer)
    return false;
  stall->asking = false;

  LocalView here = {*stall, namer(), membership.id, membership.rank};
  for (const LinkEntry& entry : links_) {
    if (entry.peer == query.peer && entry.traffic_class == stall->call.traffic_class())
      here.stats = StatsOf(entry);
  }
  const bool was_stuck = stall->peer_state.stuck || stall->peer_state.deadlock;
  stall->peer_state = InterpretReply(here, reply);
  if (!was_stuck) stall->stuck_at = CoarseNow();
  if (reply == nullptr) return false;
  stall->answered_at = stall->asked_at;

  const wire::Report* theirs = FindReport(reply->reports(), membership.id);
  if (theirs == nullptr || stall->mismatch) return false;
  stall->mismatch = FindMismatch(Calls(), *theirs);
  if (!stall->mismatch) return false;
  stall->fault_at = CoarseNow();
  stall->asked_at = {};
  return true;
}

}  // namespace hcclx::health
