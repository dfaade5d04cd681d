#include "transport/transport.h"

namespace hcclx::transport {

std::span<const Transport> Transports() {
  constexpr auto kSameServer = [](const Endpoint& self, const Endpoint& peer) {
    return self.host_id == peer.host_id && self.server == peer.server;
  };
  static constexpr Transport kAll[] = {
      {"dma", false, kSameServer, ConnectDma},
      {"tcp", true, [](const Endpoint&, const Endpoint&) { return true; }, ConnectTcp}};
  return kAll;
}

const Transport* ChooseTransport(absl::string_view wanted, const Endpoint& self,
                                 const Endpoint& peer) {
  for (const Transport& transport : Transports()) {
    if ((wanted == "auto" || wanted == transport.name) && transport.reaches(self, peer))
      return &transport;
  }
  return nullptr;
}

}  // namespace hcclx::transport
