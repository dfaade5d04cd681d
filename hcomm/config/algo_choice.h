// The grammar of HCCL_ALGO, reduced to the algorithms that we have.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "base/status.h"
#include "hcomm/types/operation.h"

namespace hcclx::config {

enum class Family : uint8_t { kAuto, kRing, kMesh, kDoubling };

struct Families {
  Family inner = Family::kAuto;  // level0: within a server
  Family outer = Family::kAuto;  // level1: between servers
  std::optional<Algorithm> exact;

  bool operator==(const Families&) const = default;
};

// By Collective. Scatter and all-to-all have one algorithm each.
using AlgoChoice = std::array<Families, static_cast<size_t>(Collective::kAllToAll) + 1>;

absl::StatusOr<AlgoChoice> ParseAlgoChoice(absl::string_view text);

}  // namespace hcclx::config
