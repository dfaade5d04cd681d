// How long a collective takes, as one of a series of calls. The defaults are fitted to
// bench/selector.py on the machine of docs/performance.md.
#pragma once

#include <cstdint>

#include "base/link_model.h"
#include "hcomm/schedule/algorithms.h"

namespace hcclx::schedule {

// kNetworkModel, unless a measured round trip shows that the servers are far apart.
LinkModel NetworkModelFor(double round_trip);

struct Machine {
  LinkModel inside = kSharedMemoryModel;
  LinkModel outside = kNetworkModel;
  double ranks_per_core = 1;  // On the most oversubscribed host; at least 1.
};

// `bytes` is the size of the larger buffer.
double EstimateSeconds(Collective collective, Algorithm algorithm, uint64_t bytes,
                       const Topology& topology, const Machine& machine);

}  // namespace hcclx::schedule
