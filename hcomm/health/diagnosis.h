// The rules that turn a stall into an error. They read no clock, take no lock and change nothing.
#pragma once

#include "hcomm/health/failure_state.h"
#include "hcomm/health/stall.h"

namespace hcclx::health {

// When nothing has moved for this long, destroying drops unmatched receives, and resuming all
// calls.
inline constexpr Duration kDrainTimeout = std::chrono::seconds(2);
// A call that waits for no peer outlasts the timeout by this much, so that a better diagnosis wins.
inline constexpr Duration kLastToTimeOut = std::chrono::seconds(2);

// All that one rank knows about one blocked call.
struct StallSnapshot {
  const Stall& stall;
  const FailureState& state;
  uint32_t rank;
  Duration exec_timeout;
  Duration heartbeat_timeout;
  bool closing;               // The program is destroying the communicator.
  bool some_wait_for_a_peer;  // Of all the communicator's stalls.
};

// The error with which the communicator fails, or ok if the call should go on waiting.
absl::Status Diagnose(const StallSnapshot& snapshot, Clock::time_point now);

// What the call waits for, as far as is known.
std::string DescribeStall(const Stall& stall, const RankNamer& namer);

}  // namespace hcclx::health
