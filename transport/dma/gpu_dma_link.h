#pragma once

#include <memory>

#include "transport/link.h"
#include "transport/link_connector.h"

namespace hcclx {

// A dma link whose payloads stay in card memory. Its cells carry only where they are.
std::unique_ptr<Link> ConnectGpuDma(LinkConnector& connector, const LinkSpec& spec);

}  // namespace hcclx
