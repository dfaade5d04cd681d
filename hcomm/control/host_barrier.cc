#include "hcomm/control/host_barrier.h"

#include <algorithm>

#include "base/text.h"

namespace hcclx::control {
namespace {

using std::chrono_literals::operator""ms;

constexpr Duration kBarrierPause = 100ms;
constexpr Duration kBarrierReplyWithin = 1000ms;
// A lost rank 0 may have released everyone just before it went.
constexpr Duration kLastReplyWithin = 300ms;

}  // namespace

void HostBarriers::Enter(std::shared_ptr<CommHealth> health, Duration timeout, Done done) {
  const uint64_t ticket = ++time_;
  health->entered_host_barrier = Clock::now();
  waiters_.emplace(ticket, Waiter{std::move(health), timeout, std::move(done)});
  SendToRoot(ticket, wire::BarrierMessage::ARRIVE);
  reactor_.After(std::min(timeout, kBarrierPause), [this, ticket] { Check(ticket); });
}

void HostBarriers::SendToRoot(uint64_t ticket, wire::BarrierMessage::Kind kind) {
  const Membership& membership = waiters_.at(ticket).health->membership;
  wire::ControlMessage message;
  wire::BarrierMessage& barrier = *message.mutable_barrier();
  barrier.set_kind(kind);
  barrier.set_ticket(ticket);
  barrier.set_communicator(membership.id);
  barrier.set_rank(membership.rank);
  barrier.set_size(membership.job_ranks.size());
  connections_.SendAmong(barrier.size(), membership.job_ranks.front(), message);
}

// Even a rank that knows of a failure asks rank 0 first: the barrier may have ended before it.
void HostBarriers::Check(uint64_t ticket) {
  if (!waiters_.contains(ticket)) return;
  Waiter& waiter = waiters_.at(ticket);
  const CommHealth& health = *waiter.health;
  const Clock::time_point now = Clock::now();
  for (const auto& [rank, peer_exit] : connections_.peer_exits()) {
    if (ReleaseBy(ticket, health::FindReport(peer_exit.reports(), health.membership.id))) return;
  }
  if (waiter.withdrawn_at) {
    const bool lost = connections_.lost(health.membership.job_ranks.front());
    const Duration limit = (lost ? kLastReplyWithin : kBarrierReplyWithin) +
                           ControlConnections::TimeToReach(health.membership.job_ranks.size());
    if (now - *waiter.withdrawn_at > limit) {
      out_of_step_.insert(health.membership.id);
      return Fail(ticket, absl::StrCat(health.namer().Name(0),
                                       " does not answer, and may be stopped or cut off"));
    }
  } else if (now - waiter.since >= waiter.timeout || !health.error().ok() ||
             health.FailureOfExitedPeer()) {
    waiter.withdrawn_at = now;
    SendToRoot(ticket, wire::BarrierMessage::WITHDRAW);
  }
  if (!waiter.asking) WatchNext(ticket);
  // Or the checks of a large communicator's waiters would crowd out its last arrivals.
  const Duration pause = ControlConnections::TimeToReach(health.membership.job_ranks.size()) / 4;
  reactor_.After(std::max(kBarrierPause, pause), [this, ticket] { Check(ticket); });
}

// Nobody is told when a rank destroys one of its communicators, so each waiter asks another.
void HostBarriers::WatchNext(uint64_t ticket) {
  Waiter& waiter = waiters_.at(ticket);
  const Membership& membership = waiter.health->membership;
  const uint32_t next = (membership.rank + 1) % membership.job_ranks.size();
  wire::Query query;
  query.set_communicator(membership.id);
  waiter.asking = true;
  connections_.Ask(
      {&membership.job_ranks[next], 1}, query, kBarrierReplyWithin,
      [this, ticket, next, health = waiter.health](const ControlConnections::Replies& replies) {
        if (!replies.empty()) health->Accept(next, replies.begin()->second);
        if (!waiters_.contains(ticket)) return;
        waiters_.at(ticket).asking = false;
        if (replies.empty()) return;
        ReleaseBy(ticket,
                  health::FindReport(replies.begin()->second.reports(), health->membership.id));
      });
}

bool HostBarriers::ReleaseBy(uint64_t ticket, const wire::Report* report) {
  const CommHealth& health = *waiters_.at(ticket).health;
  // Rank 0 stays until it has sent the others' releases.
  if (report == nullptr || report->barrier_release() <= health.barrier_release ||
      health.membership.rank == 0 || out_of_step_.contains(health.membership.id)) {
    return false;
  }
  Release(ticket, report->barrier_release());
  return true;
}

void HostBarriers::Release(uint64_t ticket, uint64_t release) {
  CommHealth& health = *waiters_.at(ticket).health;
  health.barrier_release = release;
  out_of_step_.erase(health.membership.id);
  Finish(ticket, absl::OkStatus());
}

void HostBarriers::Fail(uint64_t ticket, const std::string& who_is_missing) {
  const Waiter& waiter = waiters_.at(ticket);
  if (const auto failure = waiter.health->FailureOfExitedPeer()) ring_.Publish(*failure);
  absl::Status status = waiter.health->error();
  status.Update(Error(HCCL_E_TIMEOUT, "the host barrier of communicator ",
                      Quoted(waiter.health->membership.name), " timed out after ",
                      health::InSeconds(waiter.timeout), ": ", who_is_missing));
  Finish(ticket, std::move(status));
}

void HostBarriers::Finish(uint64_t ticket, absl::Status status) {
  waiters_.at(ticket).health->entered_host_barrier = kNever;
  waiters_.extract(ticket).mapped().done(std::move(status));
}

void HostBarriers::OnMessage(uint32_t from, const wire::BarrierMessage& barrier) {
  if (barrier.kind() == wire::BarrierMessage::ARRIVE) return Arrive(from, barrier);
  if (barrier.kind() == wire::BarrierMessage::WITHDRAW) return Withdraw(from, barrier);
  if (!waiters_.contains(barrier.ticket())) return;
  if (barrier.kind() == wire::BarrierMessage::RELEASE)
    return Release(barrier.ticket(), barrier.release());
  const health::RankNamer namer = waiters_.at(barrier.ticket()).health->namer();
  Fail(barrier.ticket(),
       absl::StrCat(namer.Names(health::SpanOf(barrier.missing()), barrier.more_missing()),
                    barrier.missing_size() == 1 ? " is" : " are", " missing"));
}

void HostBarriers::Arrive(uint32_t from, const wire::BarrierMessage& barrier) {
  BarrierState& state = states_[barrier.communicator()];
  const auto earlier = state.arrivals.find(barrier.rank());
  if (earlier == state.arrivals.end() || earlier->second.withdrew != 0) ++state.present;
  state.arrivals[barrier.rank()] = {from, barrier.ticket(), ++time_};
  if (state.present < barrier.size()) return;
  wire::ControlMessage message;
  message.mutable_barrier()->set_kind(wire::BarrierMessage::RELEASE);
  message.mutable_barrier()->set_release(time_);
  for (const auto& [rank, arrival] : state.arrivals) {
    message.mutable_barrier()->set_ticket(arrival.ticket);
    connections_.SendAmong(barrier.size(), arrival.job_rank, message);
  }
  states_.erase(barrier.communicator());
}

void HostBarriers::Withdraw(uint32_t from, const wire::BarrierMessage& barrier) {
  const auto state = states_.find(barrier.communicator());
  if (state == states_.end()) return;
  std::map<uint32_t, Arrival>& arrivals = state->second.arrivals;
  const auto own = arrivals.find(barrier.rank());
  if (own == arrivals.end() || own->second.ticket != barrier.ticket()) return;  // It was released.
  own->second.withdrew = ++time_;
  --state->second.present;

  // Blames those that never came; failing that, those that left before this rank came; and only
  // then those that ran out of time a moment before it.
  std::array<std::vector<uint32_t>, 3> missing;
  for (uint32_t rank = 0; rank < barrier.size(); ++rank) {
    const auto arrival = arrivals.find(rank);
    if (arrival == arrivals.end()) {
      missing[0].push_back(rank);
    } else if (arrival != own && arrival->second.withdrew != 0) {
      missing[arrival->second.withdrew < own->second.arrived ? 1 : 2].push_back(rank);
    }
  }
  wire::ControlMessage message;
  wire::BarrierMessage& reply = *message.mutable_barrier();
  reply.set_kind(wire::BarrierMessage::MISSING);
  reply.set_ticket(barrier.ticket());
  for (const std::vector<uint32_t>& ranks : missing) {
    if (!reply.missing().empty()) continue;
    const auto named = std::span(ranks).first(std::min(ranks.size(), health::kMostRanksNamed));
    reply.mutable_missing()->Add(named.begin(), named.end());
    reply.set_more_missing(ranks.size() - named.size());
  }
  connections_.SendAmong(barrier.size(), from, message);
}

}  // namespace hcclx::control
