#pragma once

#include <cstdint>
#include <span>

#include "base/algo_choice.h"
#include "hcomm/schedule/schedule.h"
#include "hcomm/schedule/topology.h"

namespace hcclx {

// The V forms share the schedule of their base form. A barrier is an allreduce of nothing.
enum class Collective : uint8_t {
  kAllReduce,
  kReduceScatter,
  kAllGather,
  kBroadcast,  // The root's Input(0) becomes Output(0) elsewhere.
  kReduce,
  kScatter,   // The root's Input(r) becomes rank r's Output(r).
  kAllToAll,  // Rank s's Input(r) becomes rank r's Output(s).
};

const char* NameOf(Collective collective, Algorithm algorithm);

std::span<const Algorithm> AlgorithmsFor(Collective collective);

// `algorithm` must be among AlgorithmsFor(collective).
Schedule BuildSchedule(Collective collective, Algorithm algorithm, const Topology& topology,
                       uint32_t rank, uint32_t root);

}  // namespace hcclx
