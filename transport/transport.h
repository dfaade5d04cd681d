#pragma once

#include <memory>
#include <span>

#include "transport/link.h"
#include "transport/link_connector.h"

namespace hcclx::transport {

class Transport {
 public:
  virtual ~Transport() = default;

  virtual const char* name() const = 0;
  virtual bool uses_network() const = 0;
  virtual bool Reaches(const Endpoint& self, const Endpoint& peer) const = 0;

  // Touches nothing until the link is opened. The connector and endpoints must outlive the link.
  virtual std::unique_ptr<Link> Connect(LinkConnector& connector, const LinkSpec& spec) const = 0;
};

// Every backend, fastest first.
std::span<const Transport* const> Transports();

// The fastest backend that reaches the peer, among those that `wanted` ("auto" or a name) allows;
// null if there is none.
const Transport* ChooseTransport(absl::string_view wanted, const Endpoint& self,
                                 const Endpoint& peer);

}  // namespace hcclx::transport
