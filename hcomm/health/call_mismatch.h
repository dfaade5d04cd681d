// Finds where the calls of ranks differ, and who is in the minority.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "hcomm/health/describe.h"

namespace hcclx::health {

// What this rank and one peer believe to be the same call.
struct CallMismatch {
  Call ours;
  Call theirs;

  // True if no third rank has a say, as for a send and its receive.
  bool between_two() const;
};

// The first collective that both have made, and made differently.
std::optional<CallMismatch> FindMismatch(std::span<const Call> ours, const wire::Report& theirs);

std::string Describe(const CallMismatch& mismatch, const RankNamer& namer, uint32_t rank,
                     uint32_t peer);

// The collectives of many ranks, side by side.
class CallComparison {
 public:
  struct Finding {
    uint64_t sequence;
    std::string text;
    bool certain;  // The ranks that have not been heard could not change the majority.
  };

  void Add(uint32_t rank, const Call& call);
  void Add(const wire::Report& report);

  // The first call on which any differ.
  std::optional<Finding> Find(const RankNamer& namer) const;

 private:
  std::map<uint64_t, std::map<uint32_t, Call>> calls_;  // By sequence number, then by rank.
};

}  // namespace hcclx::health
