// A communicator's settings: the environment, overridden by an HcclCommConfig.
#pragma once

#include <atomic>
#include <string>

#include "base/settings.h"

namespace hcclx {

// What HcclSetConfig chose, for communicators that neither a variable nor a config decides.
inline std::atomic<Determinism> process_determinism{Determinism::kOff};

struct Options {
  Settings settings;
  std::string name;  // Empty: one is made up.
};

// `config` may come from a program built against an older or a newer header.
absl::Status ApplyConfig(const HcclCommConfig& config, Options& options);

// `config` may be null.
absl::StatusOr<Options> ReadOptions(const HcclCommConfig* config);

}  // namespace hcclx
