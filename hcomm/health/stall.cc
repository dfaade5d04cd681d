#include "hcomm/health/stall.h"

#include <algorithm>
#include <functional>

#include "base/text.h"

namespace hcclx {
namespace {

constexpr char kCircle[] =
    "the waits close into a circle; make these calls in the same order on every rank";

Stall::Lead Cause(const Stall& stall, const std::string& text) {
  Stall::Lead lead;
  wire::Hop& hop = *lead.wait.add_trail();
  hop.set_text(text);
  hop.add_stalls(stall.id);
  return lead;
}

// Appends the peer's trail, up to the point where it comes back to this stall, if it does.
bool Extend(wire::Wait& ours, const wire::Wait& theirs, uint64_t stall) {
  for (const wire::Hop& hop : theirs.trail()) {
    wire::Hop& copy = *ours.add_trail() = hop;
    const auto again = std::ranges::find(hop.stalls(), stall);
    if (again == hop.stalls().end()) continue;
    copy.mutable_stalls()->Truncate(static_cast<int>(again - hop.stalls().begin()));
    copy.set_text(kCircle);
    copy.set_certain(false);
    return true;
  }
  return false;
}

std::string StuckLink(const Standpoint& here, uint64_t bytes) {
  return absl::StrCat("the ", here.flow.transport(), " link between ",
                      here.company.Name(here.stall.obstacle.peer), " and ",
                      here.company.Name(here.rank), " makes no progress, with ", bytes,
                      " bytes sent and not received");
}

// The peer is held up in this collective or an earlier one, so its cause is ours.
Stall::Lead Share(const Standpoint& here, const wire::Wait& theirs, const wire::Flow& their_flow) {
  Stall::Lead lead;
  const bool circle = Extend(lead.wait, theirs, here.stall.id);
  // No schedule deadlocks, so a circle within one collective has a bad link in it.
  if (circle && lead.wait.trail_size() == 1 && here.stall.link_queues) {
    const uint64_t sent = here.flow.wire_sent();
    return Cause(here.stall, StuckLink(here, sent - std::min(sent, their_flow.wire_received())));
  }
  auto& stalls = *lead.wait.mutable_trail(0)->mutable_stalls();
  stalls.Add(here.stall.id);
  std::rotate(stalls.begin(), stalls.end() - 1, stalls.end());
  return lead;
}

}  // namespace

Stall::Lead FollowLead(const Standpoint& here, const wire::Answer* answer) {
  const Stall& stall = here.stall;
  const std::string peer = here.company.Name(stall.obstacle.peer);
  if (stall.obstacle.kind == Obstacle::Kind::kBufferFull) {
    return Cause(stall,
                 absl::StrCat("messages from ", peer,
                              " that no receive has claimed are in the way, and those set aside "
                              "already fill HCCL_BUFFSIZE; receive them first, or raise it"));
  }
  if (answer == nullptr) {
    return Cause(stall, absl::StrCat(peer, " does not answer, and may be stopped or cut off"));
  }
  const wire::Report* report = FindReport(answer->reports(), here.communicator);
  const wire::Report& theirs = report == nullptr ? wire::Report::default_instance() : *report;
  const auto flow = std::ranges::find(theirs.flows(), here.flow.lane(), &wire::Flow::lane);
  const wire::Flow& their_flow =
      flow == theirs.flows().end() ? wire::Flow::default_instance() : *flow;

  const bool message = stall.call.lane() == Lane::kMessage;
  if (stall.obstacle.kind == Obstacle::Kind::kReceiving && stall.link_queues &&
      their_flow.wire_sent() > here.flow.wire_received()) {
    Stall::Lead lead =
        Cause(stall, StuckLink(here, their_flow.wire_sent() - here.flow.wire_received()));
    lead.stuck = true;
    return lead;
  }

  const uint64_t sequence = stall.call.signature.sequence;
  const bool absent = !message && theirs.issued() < sequence;
  for (const wire::Wait& wait : theirs.waits()) {
    const uint64_t their_sequence = wait.call().sequence();
    if (their_sequence == 0 || their_sequence > sequence || wait.trail().empty()) continue;
    return Share(here, wait, their_flow);
  }

  std::string text = absl::StrCat(
      peer, absent ? " has not entered " : " has issued but is not running ", Describe(stall.call));
  if (message)
    text = absl::StrCat(peer, " is not running the matching ",
                        stall.call.receives ? "send" : "receive");
  if (report == nullptr) text = absl::StrCat(peer, " has not created the communicator");

  Stall::Lead lead;
  const wire::Wait& elsewhere = answer->elsewhere();
  if (!elsewhere.trail().empty()) {
    lead = Cause(stall, absl::StrCat(text,
                                     answer->queued_behind() ? ", because that is queued behind "
                                                             : ", because it waits in ",
                                     Describe(ToCall(elsewhere.call())), " of communicator ",
                                     Quoted(elsewhere.communicator_name()), ", where "));
    // A full link is emptied without the matching call.
    const bool needs_call = stall.obstacle.kind == Obstacle::Kind::kReceiving || !message;
    lead.wait.mutable_trail(0)->set_certain(answer->queued_behind() && needs_call);
    const auto& trail = lead.wait.trail();
    lead.deadlock = Extend(lead.wait, elsewhere, stall.id) &&
                    std::all_of(trail.begin(), trail.end() - 1, std::mem_fn(&wire::Hop::certain));
  } else {
    if (report != nullptr) {
      absl::StrAppend(
          &text, "; ",
          absent || message ? LastCall(theirs) : "its stream is busy with earlier work");
    }
    if (theirs.in_host_barrier() > 0) text += "; it waits in HcclxHostBarrier";
    if (!answer->last_error().empty()) {
      absl::StrAppend(&text, "; its last error was: ", answer->last_error());
    }
    lead = Cause(stall, text);
  }
  lead.absent = absent;
  return lead;
}

}  // namespace hcclx
