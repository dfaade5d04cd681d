#include "transport/transport.h"

#include "transport/dma/dma_transport.h"
#include "transport/tcp/tcp_transport.h"

namespace hcclx::transport {

std::span<const Transport* const> Transports() {
  static const Transport* const kAll[] = {new DmaTransport, new TcpTransport};
  return kAll;
}

const Transport* ChooseTransport(absl::string_view wanted, const Endpoint& self,
                                 const Endpoint& peer) {
  for (const Transport* transport : Transports()) {
    const bool allowed = wanted == "auto" || wanted == transport->name();
    if (allowed && transport->Reaches(self, peer)) return transport;
  }
  return nullptr;
}

}  // namespace hcclx::transport
