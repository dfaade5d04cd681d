#pragma once

#include <vector>

#include "hcomm/bootstrap/job_id.h"
#include "transport/net/acceptor.h"

namespace hcclx::bootstrap {

// Gathers the ranks that call on `listeners`, on a thread that ends once all have been answered.
// `id` is for EndRendezvous. `size` is 0 if the first rank is to say it.
void ServeRendezvous(uint64_t id, std::vector<Fd> listeners, transport::AccessPolicy policy,
                     Duration timeout, uint32_t size = 0, const JobIds& job_ids = {});

// Waits for the server's thread if this process runs it. A failed server is left a moment to give
// the cause to ranks that are still on their way. `outcome` is that of this process's rank.
void EndRendezvous(uint64_t id, const absl::Status& outcome = absl::OkStatus());

}  // namespace hcclx::bootstrap
