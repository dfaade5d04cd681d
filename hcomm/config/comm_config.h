// A communicator's configuration: the environment, overridden by what its creator passed. A
// sub-communicator starts from its parent's.
#pragma once

#include <atomic>
#include <string>

#include "hcomm/config/settings.h"

namespace hcclx::config {

// What HcclSetConfig chose.
inline std::atomic<Determinism> process_determinism{Determinism::kOff};

struct CommConfig : Settings {
  // `determinism` is set only if a variable or a config chose it, and then wins.
  Determinism EffectiveDeterminism() const {
    return determinism.value_or(process_determinism.load(std::memory_order_relaxed));
  }

  std::string name;  // Empty: one is made up.
};

// `given` may come from a program built against an older or a newer header.
absl::Status ApplyConfig(const HcclCommConfig& given, CommConfig& config);

// `given` may be null.
absl::StatusOr<CommConfig> ReadCommConfig(const HcclCommConfig* given = nullptr);

}  // namespace hcclx::config
