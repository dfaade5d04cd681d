#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <string>

#include "test/mixer/scenario.h"

namespace hcclx::test::mixer {

enum class Stage : uint8_t { kStarting, kCalling, kAtFault, kCallsEnded, kFinished };

// In memory that a job's processes share.
struct SharedState {
  struct Rank {
    std::atomic<pid_t> pid;
    std::atomic<Stage> stage;
    std::atomic<uint32_t> round;
    std::array<std::atomic<uint64_t>, kMostComms> collectives_begun;
  };

  std::array<Rank, kMostRanks> ranks;
  std::atomic<bool> error_seen;
  std::atomic<bool> failed;
};

// Writes "FAILED: what" to stderr, and fails the seed.
void Fail(SharedState& shared, const std::string& what);

// The whole life of one rank.
void RunRank(const Scenario& scenario, uint32_t rank, const std::string& table,
             SharedState& shared);

}  // namespace hcclx::test::mixer
