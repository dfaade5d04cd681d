// Proves that schedules compute a collective, for any data, count and timing.
#pragma once

#include <cstdint>

#include "base/status.h"
#include "hcomm/schedule/algorithms.h"
#include "hcomm/schedule/verify/simulation.h"

namespace hcclx::schedule {

// What a correct schedule does to floating-point values.
struct Numerics {
  uint32_t roundings = 0;  // The most reducing steps between a contribution and an output.
  bool rank_order = true;  // Every sum reads the contributions in the order of their ranks.
};

// Simulate has shown that the ranks finish. This proves that:
// - each output holds each of its contributions exactly once, and no other output is written;
// - all ranks that get a sum get the same tree of reductions, and so the same bits;
// - both ends of a message give it the same chunk, so a chunk that is used up can be skipped;
// - in place, no input is read after it was overwritten (a copy onto itself writes nothing);
// - in place or not, no zero-copy read or invited reply races with another access.
absl::StatusOr<Numerics> Check(const Simulation& simulation, Collective collective, uint32_t root);

}  // namespace hcclx::schedule
