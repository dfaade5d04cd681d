#include "hcomm/control/shrinker.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/hash.h"
#include "base/text.h"

namespace hcclx::control {
namespace {

using std::chrono_literals::operator""ms;

constexpr Duration kShrinkPause = 25ms;
constexpr Duration kVoteWithin = 1000ms;
constexpr Duration kLeaderTimeout = 1500ms;
// Lower ranks get the first chance to lead. A leader reaches ranks faster than their turns come.
constexpr Duration kStagger = 50ms;
// Beyond the caller's timeout, for changes of leader. Each rank's turn to lead comes on top.
constexpr Duration kAgreeWithin = 8000ms;

bool Contains(std::span<const uint32_t> ranks, uint32_t rank) {
  return std::ranges::find(ranks, rank) != ranks.end();
}

// More than half, or half with the first. `voters` are among `electorate`.
bool IsQuorum(std::span<const uint32_t> voters, std::span<const uint32_t> electorate) {
  if (2 * voters.size() != electorate.size()) return 2 * voters.size() > electorate.size();
  return !voters.empty() && Contains(voters, electorate.front());
}

}  // namespace

void Shrinker::Begin(std::shared_ptr<CommHealth> health, Duration timeout, uint64_t grown_job,
                     Done done) {
  State& entry = states_[health->membership.id];
  entry.request = std::make_shared<Request>(
      Request{std::move(health), After(timeout), grown_job, std::move(done)});
  Step(std::shared_ptr(entry.request));
}

void Shrinker::Step(const std::shared_ptr<Request>& request) {
  const Membership& membership = request->health->membership;
  State& entry = states_.at(membership.id);
  if (entry.request != request) return;
  const Clock::time_point now = Clock::now();
  if (entry.vote.has_decided()) return Decide(wire::Ballot(entry.vote.decided()));
  if (connections_.lost(peer_table_.rank)) {
    return Finish(membership.id, "the other ranks gave this one up when it was silent");
  }
  const ptrdiff_t size = std::ssize(membership.job_ranks);
  if (now - kAgreeWithin - kStagger * size > request->deadline) {
    return Finish(membership.id, "the survivors could not agree in time");
  }
  const Duration round = ControlConnections::TimeToReach(size);
  reactor_.After(std::max(kShrinkPause, round / 8), [this, request] { Step(request); });

  if (!request->leading) {
    if (now - entry.led_at < kLeaderTimeout + round && !connections_.lost(entry.leader)) {
      request->no_leader_since = now;
      return;
    }
    const ptrdiff_t before = std::ranges::count_if(membership.job_ranks, [&](uint32_t rank) {
      return rank < peer_table_.rank && !connections_.lost(rank);
    });
    request->leading = now - request->no_leader_since >= kStagger * before;
  }
  if (request->leading && !request->asking) Prepare(request);
}

// Calls `next` unless the votes show a decision or a higher ballot.
void Shrinker::Poll(const std::shared_ptr<Request>& request, std::span<const uint32_t> ranks,
                    const wire::Ballot& ballot,
                    const std::function<void(const ControlConnections::Replies&)>& next) {
  wire::Query query;
  *query.mutable_ballot() = ballot;
  request->asking = true;
  connections_.Ask(ranks, query, kVoteWithin,
                   [this, request, ballot, next](const ControlConnections::Replies& replies) {
                     request->asking = false;
                     State& entry = states_.at(ballot.communicator());
                     for (const auto& [rank, reply] : replies) {
                       const wire::Vote& vote = reply.vote();
                       if (vote.has_decided()) return Decide(vote.decided());
                       entry.vote.set_promised(std::max(entry.vote.promised(), vote.promised()));
                     }
                     if (entry.request == request && entry.vote.promised() == ballot.number() &&
                         !connections_.lost(peer_table_.rank)) {
                       next(replies);
                     }
                   });
}

void Shrinker::Prepare(const std::shared_ptr<Request>& request) {
  const Membership& membership = request->health->membership;
  wire::Ballot ballot;
  ballot.set_communicator(membership.id);
  const uint64_t round = (states_.at(membership.id).vote.promised() >> 32) + 1;
  ballot.set_number(round << 32 | peer_table_.rank);
  const bool deadline_passed = Clock::now() >= request->deadline;
  Poll(request, membership.job_ranks, ballot,
       [this, request, ballot, deadline_passed](const ControlConnections::Replies& promises) {
         Propose(request, ballot, deadline_passed, promises);
       });
}

void Shrinker::Propose(const std::shared_ptr<Request>& request, wire::Ballot ballot,
                       bool deadline_passed, const ControlConnections::Replies& promises) {
  const Membership& membership = request->health->membership;
  // A rank that has ended cannot be on another side of a partition, so it needs no outvoting.
  std::vector<uint32_t> electorate;
  std::vector<uint32_t> voters;
  std::vector<uint32_t> missing;  // Ranks of the communicator.
  wire::Ballot::Outcome outcome;
  outcome.set_grown_job(request->grown_job);
  const wire::Ballot* accepted = &wire::Ballot::default_instance();
  for (uint32_t member = 0; member < membership.job_ranks.size(); ++member) {
    const uint32_t rank = membership.job_ranks[member];
    const wire::PeerExit* peer_exit = connections_.ExitOf(rank);
    const auto promise = promises.find(rank);
    const wire::Vote& vote =
        promise == promises.end() ? wire::Vote::default_instance() : promise->second.vote();
    if (vote.accepted().number() > accepted->number()) accepted = &vote.accepted();
    const bool takes_part = peer_exit == nullptr && vote.shrinking() && !vote.closed();
    if (!takes_part) outcome.add_left_out(rank);
    if (!takes_part || vote.grown_job() != outcome.grown_job()) outcome.clear_grown_job();
    if (vote.closed() || (peer_exit != nullptr && peer_exit->kind() != wire::PeerExit::SILENT))
      continue;
    electorate.push_back(rank);
    if (takes_part) {
      voters.push_back(rank);
    } else {
      if (peer_exit == nullptr && !deadline_passed) return;
      missing.push_back(member);
    }
  }
  if (!IsQuorum(voters, electorate)) {
    return Finish(membership.id,
                  absl::StrCat("only ", voters.size(), " of the ", electorate.size(),
                               " ranks that may be alive took part, which is too few; it lacked ",
                               request->health->namer().Names(missing)));
  }

  std::sort(outcome.mutable_left_out()->begin(), outcome.mutable_left_out()->end());
  // An earlier leader's proposal may already be some rank's result.
  *ballot.mutable_outcome() = accepted->has_outcome() ? accepted->outcome() : outcome;
  Poll(request, voters, ballot,
       [this, request, ballot, electorate](const ControlConnections::Replies& replies) {
         std::vector<uint32_t> acceptors;
         for (const auto& [rank, reply] : replies) acceptors.push_back(rank);
         if (!IsQuorum(acceptors, electorate)) return;
         wire::ControlMessage message;
         *message.mutable_decision() = ballot;
         const std::vector<uint32_t>& members = request->health->membership.job_ranks;
         request->asking = true;  // No more ballots while the decision is on its way.
         for (const uint32_t rank : members) connections_.SendAmong(members.size(), rank, message);
       });
}

wire::Vote Shrinker::Vote(uint32_t from, const wire::Ballot& ballot) {
  State& entry = states_[ballot.communicator()];
  const bool leading = entry.request != nullptr && entry.request->leading;
  if (from != peer_table_.rank && (!leading || from < peer_table_.rank)) {
    entry.leader = from;
    entry.led_at = Clock::now();
    if (leading) entry.request->leading = false;
  }
  if (ballot.number() >= entry.vote.promised()) {
    entry.vote.set_promised(ballot.number());
    if (ballot.has_outcome()) *entry.vote.mutable_accepted() = ballot;
  }
  entry.vote.set_closed(registry_.IsClosed(ballot.communicator()));
  entry.vote.set_shrinking(entry.request != nullptr);
  entry.vote.set_grown_job(entry.request == nullptr ? 0 : entry.request->grown_job);
  return entry.vote;
}

void Shrinker::Decide(const wire::Ballot& decision) {
  State& entry = states_[decision.communicator()];
  *entry.vote.mutable_decided() = decision;
  if (entry.request == nullptr) return;
  const Membership& old = entry.request->health->membership;
  const std::span left_out = health::SpanOf(decision.outcome().left_out());
  const uint64_t grown_job = decision.outcome().grown_job();
  // A rank that gave up on its vote has left the grown job.
  if (Contains(left_out, peer_table_.rank) ||
      (grown_job != 0 && grown_job != entry.request->grown_job)) {
    return Finish(old.id, "the other ranks have gone on without this one");
  }
  if (grown_job != 0) return std::exchange(entry.request, nullptr)->done(std::nullopt);
  Membership fresh = {.id = StableHash("without " + absl::StrJoin(left_out, " "), old.id),
                      .name = old.name + ".shrunk"};
  for (const uint32_t rank : old.job_ranks) {
    if (rank == peer_table_.rank) fresh.rank = fresh.job_ranks.size();
    if (!std::ranges::binary_search(left_out, rank)) {
      fresh.job_ranks.push_back(rank);
    } else {
      ring_.IgnoreReportsFrom(rank);
    }
  }
  std::exchange(entry.request, nullptr)->done(std::move(fresh));
}

void Shrinker::Finish(uint64_t communicator, const std::string& failure) {
  const std::shared_ptr<Request> request = std::exchange(states_.at(communicator).request, nullptr);
  request->done(Error(HCCL_E_UNAVAIL, "cannot shrink communicator ",
                      Quoted(request->health->membership.name), ": ", failure));
}

}  // namespace hcclx::control
