#pragma once

#include <vector>

#include "transport/net/acceptor.h"

namespace hcclx {

// Gathers the ranks that call on `listeners`, on a thread that ends once all have been answered.
// `id` is for EndRendezvous.
void ServeRendezvous(uint64_t id, std::vector<Fd> listeners, AccessPolicy policy, Duration timeout);

// Waits for the server's thread if this process runs it. A failed server is left a moment to give
// the cause to ranks that are still on their way.
void EndRendezvous(uint64_t id);

}  // namespace hcclx
