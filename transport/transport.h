#pragma once

#include <memory>
#include <span>

#include "transport/link.h"
#include "transport/link_connector.h"
#include "transport/traits.h"

namespace hcclx::transport {

struct Transport : Traits {
  bool (*reaches)(const Endpoint& self, const Endpoint& peer);
  // Touches nothing until the link is opened. The connector and endpoints must outlive the link.
  std::unique_ptr<Link> (*connect)(LinkConnector& connector, const LinkSpec& spec);
  // If set, it must have succeeded for the connector before any link is made, by either end.
  absl::Status (*prepare)(LinkConnector& connector, const Endpoint& self) = nullptr;
};

// Through memory that both ranks map, between threads or processes of one server.
std::unique_ptr<Link> ConnectDma(LinkConnector& connector, const LinkSpec& spec);
// A dma link whose payloads stay in GPU memory. Its descriptors carry only where they are.
std::unique_ptr<Link> ConnectGpuDma(LinkConnector& connector, const LinkSpec& spec);
// Polled by whoever runs the call.
std::unique_ptr<Link> ConnectTcp(LinkConnector& connector, const LinkSpec& spec);
// Over whichever of UCX's layers reaches the peer. Preparing loads UCX, and starts a worker.
absl::Status PrepareUcx(LinkConnector& connector, const Endpoint& self);
std::unique_ptr<Link> ConnectUcx(LinkConnector& connector, const LinkSpec& spec);
// Lets a link that moves host memory carry a GPU's, through pinned buffers that kernels read and
// write directly. The link's queue and the socket drain while the GPU works on the next tile.
std::unique_ptr<Link> StageForGpu(std::unique_ptr<Link> link, const LinkSpec& spec);

// Every transport, in the order of kAllTraits.
std::span<const Transport> Transports();

// The first transport that reaches the peer, among those that `wanted` ("auto" or names) allows;
// null if there is none.
const Transport* ChooseTransport(absl::string_view wanted, const Endpoint& self,
                                 const Endpoint& peer);

}  // namespace hcclx::transport
