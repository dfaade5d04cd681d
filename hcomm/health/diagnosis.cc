#include "hcomm/health/diagnosis.h"

#include <algorithm>

namespace hcclx::health {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

// After this a rank goes by what it knows itself of a mismatch or a broken link.
constexpr Duration kQueryLimit = 1700ms;
// The time for an exited peer's last bytes, and for better news of it, to arrive.
constexpr Duration kExitGrace = 100ms;
constexpr Duration kExitGraceOnNetwork = 400ms;
// News travels round a cycle in less than this, so one that lasts is not made of stale parts.
constexpr Duration kDeadlockAfter = 2s;

}  // namespace

std::string DescribeStall(const Stall& stall, const RankNamer& namer) {
  if (stall.queued()) return "it is queued behind an earlier call that has not run on its stream";
  if (!stall.peer_state.wait.chain().empty()) return DescribeWait(stall.peer_state.wait);
  return absl::StrCat(namer.Name(stall.wait_reason.peer), " has not answered yet");
}

absl::Status Diagnose(const StallSnapshot& snapshot, Clock::time_point now) {
  const Stall& stall = snapshot.stall;
  const FailureState& state = snapshot.state;
  const RankNamer& namer = state.namer;
  const uint32_t peer = stall.wait_reason.peer;
  const bool broken = !stall.link_error.ok();
  const bool waited_for_reply = now - stall.fault_at > kQueryLimit;

  // The calls differ. If more ranks have a say, a comparison of all of them gets its time first.
  if (stall.mismatch) {
    if (!stall.mismatch->between_two() && !waited_for_reply) return absl::OkStatus();
    return Error(HCCL_E_PARA, Describe(*stall.mismatch, namer, snapshot.rank, peer));
  }

  // The peer has gone.
  if (const ExitRecord* exited = stall.queued() ? nullptr : state.ExitOf(peer)) {
    Duration grace = stall.link_is_socket && !broken ? kExitGraceOnNetwork : kExitGrace;
    // An unmatched receive is about to be dropped, which fails nothing else.
    if (snapshot.closing && stall.call.receives && state.FirstFailedPeer() == nullptr)
      grace = 2 * kDrainTimeout;
    if (now - std::max(exited->at, stall.since) < grace) return absl::OkStatus();
    return Error(HCCL_E_REMOTE, state.Explain(*exited));
  }

  // Another member went before this peer made the call, and so cannot have done its part.
  if (stall.peer_state.absent && stall.call.needs_everyone() && !state.exits.empty() &&
      stall.answered_at > state.exits.front().at + kExitGrace) {
    return Error(HCCL_E_REMOTE, state.Explain(state.exits.front()));
  }

  // The link broke. A reply after the break shows that the peer has neither died nor failed.
  if (broken && (stall.answered_at >= stall.fault_at || waited_for_reply)) {
    return Error(HcclCodeOf(stall.link_error), "the link from ", namer.Name(snapshot.rank), " to ",
                 namer.Name(peer), " broke: ", stall.link_error.message());
  }

  // The peer has sent bytes that do not arrive.
  if (stall.peer_state.stuck && !stall.call.is_p2p() &&
      now - stall.stuck_at > snapshot.heartbeat_timeout) {
    return Error(HCCL_E_NETWORK, DescribeStall(stall, namer), ", for ",
                 InSeconds(snapshot.heartbeat_timeout), " (HCCLX_HEARTBEAT_TIMEOUT)");
  }

  if (stall.peer_state.deadlock && stall.answered_at - stall.stuck_at > kDeadlockAfter) {
    return Error(HCCL_E_TIMEOUT, "deadlock: ", DescribeStall(stall, namer));
  }

  // Time is up. A queued call leaves that to one that can name a peer.
  if (now - stall.since - (stall.queued() ? kLastToTimeOut : 0s) < snapshot.exec_timeout ||
      (stall.queued() && snapshot.some_wait_for_a_peer)) {
    return absl::OkStatus();
  }
  return Error(HCCL_E_TIMEOUT, "timed out after ", InSeconds(snapshot.exec_timeout),
               " (HCCL_EXEC_TIMEOUT): ", DescribeStall(stall, namer));
}

}  // namespace hcclx::health
