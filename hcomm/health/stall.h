// A call that has been blocked for a while, and what is known about why.
#pragma once

#include <optional>

#include "hcomm/executor/obstacle.h"
#include "hcomm/health/dispute.h"

namespace hcclx {

class Book;

// Guarded by its book's mutex. Times are those of CoarseNow.
struct Stall {
  // What the peer's latest answer showed.
  struct Lead {
    wire::Wait wait;        // Only its trail is set.
    bool absent = false;    // The peer itself has not made the call.
    bool stuck = false;     // Bytes that the peer has sent do not arrive.
    bool deadlock = false;  // The chain is a circle of certain hops.
  };

  Book* book = nullptr;
  uint64_t id = 0;
  Call call;
  Clock::time_point since;
  bool warned = false;
  bool judged = false;          // A verdict is on its way.
  Clock::time_point listed_at;  // Only the thread that runs the call uses this one.
  std::vector<QueuedCall> queued_behind;

  // These start afresh when the obstacle is another link.
  Obstacle obstacle;
  bool link_queues = false;
  uint64_t progress = 0;  // Of the link, or of the calls that this one is queued behind.
  std::optional<Dispute> dispute;
  absl::Status breakage;
  Clock::time_point doomed_at;  // When either of those two was set.
  Lead lead;
  Clock::time_point stuck_at;  // When the lead became stuck or a deadlock.
  Clock::time_point asked_at;
  Clock::time_point answered_at;  // When the latest answered question was asked.
  bool asking = false;

  bool queued() const { return obstacle.kind == Obstacle::Kind::kQueued; }
};

// The view from one end of a stalled link.
struct Standpoint {
  const Stall& stall;
  Company company;
  uint64_t communicator;
  uint32_t rank;
  wire::Flow flow;
};

// Extends the peer's own chain of waits, or finds the cause in the peer. `answer` is null if it
// gave none.
Stall::Lead FollowLead(const Standpoint& standpoint, const wire::Answer* answer);

}  // namespace hcclx
