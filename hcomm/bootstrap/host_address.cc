#include "hcomm/bootstrap/host_address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <memory>
#include <set>
#include <tuple>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/fd.h"
#include "base/text.h"

namespace hcclx::bootstrap {
namespace {

// Null unless another host could be given this address.
const void* BinaryAddress(const sockaddr* address) {
  if (address == nullptr) return nullptr;
  if (address->sa_family == AF_INET)
    return &reinterpret_cast<const sockaddr_in*>(address)->sin_addr;
  if (address->sa_family != AF_INET6) return nullptr;
  const in6_addr* binary = &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
  return IN6_IS_ADDR_LINKLOCAL(binary) ? nullptr : binary;
}

// The position in the filter of the first name that matches, or the filter's size.
size_t MatchPosition(const config::InterfaceFilter& filter, absl::string_view interface) {
  const auto matches = [&](const std::string& name) {
    return filter.exact ? interface == name : absl::StartsWith(interface, name);
  };
  return std::ranges::find_if(filter.names, matches) - filter.names.begin();
}

}  // namespace

absl::StatusOr<std::vector<InterfaceAddress>> ListInterfaceAddresses() {
  const StdioGuard guard;
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return SystemError("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<InterfaceAddress> addresses;
  for (const ifaddrs* item = first; item != nullptr; item = item->ifa_next) {
    const void* binary = BinaryAddress(item->ifa_addr);
    if (binary == nullptr || (item->ifa_flags & IFF_UP) == 0) continue;
    char ip[INET6_ADDRSTRLEN] = {};
    inet_ntop(item->ifa_addr->sa_family, binary, ip, sizeof(ip));
    addresses.push_back({item->ifa_name, ip, (item->ifa_flags & IFF_LOOPBACK) != 0,
                         (item->ifa_flags & IFF_RUNNING) != 0});
  }
  return addresses;
}

absl::StatusOr<std::string> ChooseHostAddress(const config::Settings& settings) {
  if (!settings.if_ip.empty()) return settings.if_ip;
  HCCLX_ASSIGN_OR_RETURN(std::vector<InterfaceAddress> addresses, ListInterfaceAddresses());
  return ChooseHostAddress(settings, std::move(addresses));
}

absl::StatusOr<std::string> ChooseHostAddress(const config::Settings& settings,
                                              std::vector<InterfaceAddress> addresses) {
  if (!settings.if_ip.empty()) return settings.if_ip;
  const config::InterfaceFilter& filter = settings.interfaces;
  std::set<std::string> names;
  for (const InterfaceAddress& address : addresses) names.insert(address.name);
  std::erase_if(addresses, [&](const InterfaceAddress& address) {
    const bool listed = MatchPosition(filter, address.name) < filter.names.size();
    return !filter.names.empty() && listed == filter.exclude;
  });
  if (addresses.empty()) {
    return Error(HCCL_E_PARA, "no network interface that HCCL_SOCKET_IFNAME allows is up; ",
                 names.empty() ? "none is up at all" : "choose among ", absl::StrJoin(names, ", "));
  }
  // The family is only a preference: a host that has just the other one still works.
  const auto preference = [&](const InterfaceAddress& address) {
    return std::tuple(MatchPosition(filter, address.name), address.loopback, !address.running,
                      absl::StartsWith(address.name, "docker"),
                      absl::StrContains(address.ip, ':') != settings.ipv6, address.name);
  };
  return std::ranges::min_element(addresses, {}, preference)->ip;
}

absl::StatusOr<std::string> PreferHostAddress(const config::Settings& settings,
                                              const std::string& reached_from) {
  if (settings.interfaces.names.empty()) return reached_from;
  HCCLX_ASSIGN_OR_RETURN(const std::vector<InterfaceAddress> addresses, ListInterfaceAddresses());
  const auto used = std::ranges::find(addresses, reached_from, &InterfaceAddress::ip);
  if (used != addresses.end() && ChooseHostAddress(settings, {*used}).ok()) return reached_from;
  HCCLX_ASSIGN_OR_RETURN(const std::string chosen, ChooseHostAddress(settings, addresses));
  return IsLoopback(chosen) ? reached_from : chosen;
}

}  // namespace hcclx::bootstrap
