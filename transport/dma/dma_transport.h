// Links through memory that both ranks map, between threads or processes of one host.
#pragma once

#include "transport/transport.h"

namespace hcclx::transport {

class DmaTransport final : public Transport {
 public:
  const char* name() const override { return "dma"; }
  bool uses_network() const override { return false; }
  bool Reaches(const Endpoint& self, const Endpoint& peer) const override {
    return self.host_id == peer.host_id && self.server == peer.server;
  }
  std::unique_ptr<Link> Connect(LinkConnector& connector, const LinkSpec& spec) const override;
};

}  // namespace hcclx::transport
