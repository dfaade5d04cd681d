#pragma once

#include <string>
#include <vector>

#include "base/status.h"
#include "hcomm/config/settings.h"

namespace hcclx::bootstrap {

struct InterfaceAddress {
  std::string name;
  std::string ip;  // Canonical.
  bool loopback = false;
  bool running = true;  // False without a carrier.
};

// Those of this host's interfaces that are up, without IPv6 link-local addresses.
absl::StatusOr<std::vector<InterfaceAddress>> ListInterfaceAddresses();

// The IP literal that root info advertises: HCCL_IF_IP, else an interface that HCCL_SOCKET_IFNAME
// allows; ordinary ones by name, then docker*, then loopback.
absl::StatusOr<std::string> ChooseHostAddress(const config::Settings& settings);
absl::StatusOr<std::string> ChooseHostAddress(const config::Settings& settings,
                                              std::vector<InterfaceAddress> addresses);

// The address on which a rank that reached another host from `reached_from` is to be called: that
// one, unless HCCL_SOCKET_IFNAME rules it out for another that is not loopback.
absl::StatusOr<std::string> PreferHostAddress(const config::Settings& settings,
                                              const std::string& reached_from);

}  // namespace hcclx::bootstrap
