// A call that has been blocked for a while, and what is known about why.
#pragma once

#include <optional>

#include "hcomm/health/call_mismatch.h"
#include "hcomm/types/wait_reason.h"

namespace hcclx::health {

class CommHealth;

// What the peer's latest answer showed.
struct PeerState {
  wire::Wait wait;        // Only its chain is set.
  bool absent = false;    // The peer itself has not made the call.
  bool stuck = false;     // Bytes that the peer has sent do not arrive.
  bool deadlock = false;  // The chain is a cycle of certain hops.
};

// What is known of the link that a call waits for. It starts afresh with another link.
struct LinkFindings {
  bool link_is_socket = false;
  uint64_t progress = 0;  // Of the link, or of the calls that this one is queued behind.
  std::optional<CallMismatch> mismatch;
  absl::Status link_error;
  Clock::time_point fault_at;  // When either of those two was set.
  PeerState peer_state;
  Clock::time_point stuck_at;  // When the peer state became stuck or a deadlock.
  Clock::time_point asked_at;
  Clock::time_point answered_at;  // When the latest answered query was asked.
  bool asking = false;
};

// Guarded by its communicator's mutex. Times are those of CoarseNow.
struct Stall : LinkFindings {
  CommHealth* health = nullptr;
  uint64_t id = 0;
  Call call;
  Clock::time_point since;
  bool warned = false;
  bool diagnosed = false;       // Its failure is on its way.
  Clock::time_point listed_at;  // Only the thread that runs the call uses this one.
  std::vector<QueuedCall> queued_behind;
  WaitReason wait_reason;

  bool queued() const { return wait_reason.kind == WaitReason::Kind::kQueued; }
};

// The view from one end of a stalled link.
struct LocalView {
  const Stall& stall;
  RankNamer namer;
  uint64_t communicator;
  uint32_t rank;
  wire::LinkStats stats;
};

// Extends the peer's own chain of waits, or finds the cause in the peer. `reply` is null if it
// gave none.
PeerState InterpretReply(const LocalView& here, const wire::Reply* reply);

}  // namespace hcclx::health
