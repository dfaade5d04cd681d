#include "hcomm/health/stall.h"

#include <algorithm>
#include <functional>

#include "base/text.h"

namespace hcclx::health {
namespace {

constexpr char kCycle[] =
    "the waits close into a cycle; make these calls in the same order on every rank";

PeerState ChainEndingIn(const Stall& stall, const std::string& text) {
  PeerState peer_state;
  wire::Hop& hop = *peer_state.wait.add_chain();
  hop.set_text(text);
  hop.add_stalls(stall.id);
  return peer_state;
}

// Appends the peer's chain, up to the point where it comes back to this stall, if it does.
bool Extend(wire::Wait& ours, const wire::Wait& theirs, uint64_t stall) {
  for (const wire::Hop& hop : theirs.chain()) {
    wire::Hop& copy = *ours.add_chain() = hop;
    const auto again = std::ranges::find(hop.stalls(), stall);
    if (again == hop.stalls().end()) continue;
    copy.mutable_stalls()->Truncate(static_cast<int>(again - hop.stalls().begin()));
    copy.set_text(kCycle);
    copy.set_certain(false);
    return true;
  }
  return false;
}

std::string StuckLink(const LocalView& here, uint64_t bytes) {
  return absl::StrCat("the ", here.stats.transport(), " link between ",
                      here.namer.Name(here.stall.wait_reason.peer), " and ",
                      here.namer.Name(here.rank), " makes no progress, with ", bytes,
                      " bytes sent and not received");
}

// The peer is held up in this collective or an earlier one, so its cause is ours.
PeerState JoinChain(const LocalView& here, const wire::Wait& theirs,
                    const wire::LinkStats& their_stats) {
  PeerState peer_state;
  const bool cycle = Extend(peer_state.wait, theirs, here.stall.id);
  // No schedule deadlocks, so a cycle within one collective has a bad link in it.
  if (cycle && peer_state.wait.chain_size() == 1 && here.stall.link_is_socket) {
    const uint64_t sent = here.stats.wire_sent();
    return ChainEndingIn(here.stall,
                         StuckLink(here, sent - std::min(sent, their_stats.wire_received())));
  }
  auto& stalls = *peer_state.wait.mutable_chain(0)->mutable_stalls();
  stalls.Add(here.stall.id);
  std::rotate(stalls.begin(), stalls.end() - 1, stalls.end());
  return peer_state;
}

}  // namespace

PeerState InterpretReply(const LocalView& here, const wire::Reply* reply) {
  const Stall& stall = here.stall;
  const std::string peer = here.namer.Name(stall.wait_reason.peer);
  if (stall.wait_reason.kind == WaitReason::Kind::kBufferFull) {
    return ChainEndingIn(
        stall, absl::StrCat("messages from ", peer,
                            " that no receive has claimed are in the way, and those set aside "
                            "already fill HCCL_BUFFSIZE; receive them first, or raise it"));
  }
  if (reply == nullptr) {
    return ChainEndingIn(stall,
                         absl::StrCat(peer, " does not answer, and may be stopped or cut off"));
  }
  const wire::Report* report = FindReport(reply->reports(), here.communicator);
  const wire::Report& theirs = report == nullptr ? wire::Report::default_instance() : *report;
  const auto stats = std::ranges::find(theirs.links(), here.stats.traffic_class(),
                                       &wire::LinkStats::traffic_class);
  const wire::LinkStats& their_stats =
      stats == theirs.links().end() ? wire::LinkStats::default_instance() : *stats;

  const bool message = stall.call.is_p2p();
  if (stall.wait_reason.kind == WaitReason::Kind::kReceiving && stall.link_is_socket &&
      their_stats.wire_sent() > here.stats.wire_received()) {
    PeerState peer_state =
        ChainEndingIn(stall, StuckLink(here, their_stats.wire_sent() - here.stats.wire_received()));
    peer_state.stuck = true;
    return peer_state;
  }

  const uint64_t sequence = stall.call.signature.sequence;
  const bool absent = !message && theirs.issued() < sequence;
  for (const wire::Wait& wait : theirs.waits()) {
    const uint64_t their_sequence = wait.call().sequence();
    if (their_sequence == 0 || their_sequence > sequence || wait.chain().empty()) continue;
    return JoinChain(here, wait, their_stats);
  }

  std::string text = absl::StrCat(
      peer, absent ? " has not entered " : " has issued but is not running ", Describe(stall.call));
  if (message)
    text = absl::StrCat(peer, " is not running the matching ",
                        stall.call.receives ? "send" : "receive");
  if (report == nullptr) text = absl::StrCat(peer, " has not created the communicator");

  PeerState peer_state;
  const wire::Wait& elsewhere = reply->elsewhere();
  if (!elsewhere.chain().empty()) {
    peer_state = ChainEndingIn(
        stall, absl::StrCat(text,
                            reply->queued_behind() ? ", because that is queued behind "
                                                   : ", because it waits in ",
                            Describe(ToCall(elsewhere.call())), " of communicator ",
                            Quoted(elsewhere.communicator_name()), ", where "));
    // A full link is emptied without the matching call.
    const bool needs_call = stall.wait_reason.kind == WaitReason::Kind::kReceiving || !message;
    peer_state.wait.mutable_chain(0)->set_certain(reply->queued_behind() && needs_call);
    const auto& chain = peer_state.wait.chain();
    peer_state.deadlock =
        Extend(peer_state.wait, elsewhere, stall.id) &&
        std::all_of(chain.begin(), chain.end() - 1, std::mem_fn(&wire::Hop::certain));
  } else {
    if (report != nullptr) {
      absl::StrAppend(
          &text, "; ",
          absent || message ? LastCall(theirs) : "its stream is busy with earlier work");
    }
    if (theirs.in_host_barrier() > 0) text += "; it waits in HcclxHostBarrier";
    if (!reply->last_error().empty()) {
      absl::StrAppend(&text, "; its last error was: ", reply->last_error());
    }
    peer_state = ChainEndingIn(stall, text);
  }
  peer_state.absent = absent;
  return peer_state;
}

}  // namespace hcclx::health
