// The table of transports, for the settings, the planner and the tools. It links none of them.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "base/link_model.h"

namespace hcclx::transport {

struct Traits {
  const char* name;
  bool uses_network;
  bool opt_in;  // "auto" never takes it.
  LinkModel within_server;

  // `wanted` is a value of HCCLX_TRANSPORT.
  bool AllowedBy(absl::string_view wanted) const {
    return wanted == "auto" ? !opt_in : absl::StrContains(wanted, name);
  }
};

inline constexpr Traits kDmaTraits = {"dma", false, false, kSharedMemoryModel};
inline constexpr Traits kTcpTraits = {"tcp", true, false, kNetworkModel};
// The model is that of UCX's shared memory, where a large message takes a handshake and a copy.
inline constexpr Traits kUcxTraits = {"ucx", true, true, {1e-6, 0.6e-6, 0.04e-9, true}};
// In order of preference.
inline constexpr std::array kAllTraits = {kDmaTraits, kTcpTraits, kUcxTraits};

// The values of HCCLX_TRANSPORT. "dma+NAME" uses NAME only between servers.
inline std::vector<std::string> Choices() {
  std::vector<std::string> choices = {"auto"};
  for (const Traits& traits : kAllTraits) {
    choices.emplace_back(traits.name);
    if (traits.opt_in) choices.push_back(std::string(kDmaTraits.name) + "+" + traits.name);
  }
  return choices;
}

// `wanted` is one of those.
inline LinkModel ModelWithinServer(absl::string_view wanted) {
  const auto allowed = [&](const Traits& traits) { return traits.AllowedBy(wanted); };
  return std::ranges::find_if(kAllTraits, allowed)->within_server;
}

}  // namespace hcclx::transport
