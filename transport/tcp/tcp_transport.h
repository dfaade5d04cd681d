// Links over TCP, polled by whoever runs the operation.
#pragma once

#include "transport/transport.h"

namespace hcclx::transport {

class TcpTransport final : public Transport {
 public:
  const char* name() const override { return "tcp"; }
  bool uses_network() const override { return true; }
  bool Reaches(const Endpoint& /*self*/, const Endpoint& /*peer*/) const override { return true; }
  std::unique_ptr<Link> Connect(LinkConnector& connector, const LinkSpec& spec) const override;
};

}  // namespace hcclx::transport
