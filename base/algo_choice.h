// The grammar of HCCL_ALGO, reduced to the algorithms that we have.
#pragma once

#include <cstdint>
#include <optional>

#include "base/status.h"

namespace hcclx {

enum class Algorithm : uint8_t {
  kMesh,  // Every pair talks directly. Allreduce in two shots.
  kOneShot,
  kRing,      // Within servers and between them. A broadcast is a pipelined chain.
  kMeshMesh,  // Within servers, then between them.
  kMeshRing,
  kRingMesh,
  kTree,          // Through one leader per server.
  kTreeDoubling,  // Likewise, with recursive doubling between the leaders.
  kDoubling,      // Recursive doubling between all ranks.
};

const char* NameOf(Algorithm algorithm);

enum class Family : uint8_t { kAuto, kRing, kMesh, kDoubling };

struct Families {
  Family inner = Family::kAuto;  // level0: within a server
  Family outer = Family::kAuto;  // level1: between servers
  std::optional<Algorithm> exact;

  bool operator==(const Families&) const = default;
};

struct AlgoChoice {
  Families all_reduce, all_gather, reduce_scatter, broadcast, reduce;
};

absl::StatusOr<AlgoChoice> ParseAlgoChoice(absl::string_view text);

}  // namespace hcclx
