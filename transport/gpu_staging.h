#pragma once

#include <memory>

#include "transport/link.h"
#include "transport/link_connector.h"

namespace hcclx::transport {

// Lets a link that moves host memory carry a GPU's, through pinned buffers that kernels read and
// write directly. The link's queue and the socket drain while the GPU works on the next tile.
std::unique_ptr<Link> StageForGpu(std::unique_ptr<Link> link, const LinkSpec& spec);

}  // namespace hcclx::transport
