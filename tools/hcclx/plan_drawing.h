#pragma once

#include <cstdint>
#include <string>

#include "hcomm/schedule/topology.h"
#include "hcomm/schedule/verify/simulation.h"

namespace hcclx {

inline constexpr uint32_t kMaxDrawnRanks = 16;

// An SVG with a row of steps for each rank, and a line for each message. `title` is not escaped.
std::string DrawSchedule(const schedule::Simulation& simulation, const schedule::Topology& topology,
                         const std::string& title);

}  // namespace hcclx
