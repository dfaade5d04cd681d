#pragma once

#include <memory>

#include "transport/link.h"
#include "transport/switchboard.h"

namespace hcclx {

// A dma link whose payloads stay in card memory. Its cells carry only where they are.
std::unique_ptr<Link> ConnectGpuDma(Switchboard& switchboard, const LinkSpec& spec);

}  // namespace hcclx
