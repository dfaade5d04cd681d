#include "transport/transport.h"

namespace hcclx::transport {

std::span<const Transport> Transports() {
  constexpr auto kSameServer = [](const Endpoint& self, const Endpoint& peer) {
    return self.host_id == peer.host_id && self.server == peer.server;
  };
  constexpr auto kAnywhere = [](const Endpoint&, const Endpoint&) { return true; };
  static constexpr Transport kAll[] = {{kDmaTraits, kSameServer, ConnectDma},
                                       {kTcpTraits, kAnywhere, ConnectTcp},
                                       {kUcxTraits, kAnywhere, ConnectUcx, PrepareUcx}};
  static_assert(std::size(kAll) == kAllTraits.size());
  return kAll;
}

const Transport* ChooseTransport(absl::string_view wanted, const Endpoint& self,
                                 const Endpoint& peer) {
  for (const Transport& transport : Transports()) {
    if (transport.AllowedBy(wanted) && transport.reaches(self, peer)) return &transport;
  }
  return nullptr;
}

}  // namespace hcclx::transport
