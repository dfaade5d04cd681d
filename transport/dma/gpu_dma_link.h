#pragma once

#include <memory>

#include "transport/link.h"
#include "transport/link_connector.h"

namespace hcclx::transport {

// A dma link whose payloads stay in GPU memory. Its descriptors carry only where they are.
std::unique_ptr<Link> ConnectGpuDma(LinkConnector& connector, const LinkSpec& spec);

}  // namespace hcclx::transport
