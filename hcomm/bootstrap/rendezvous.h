// Every rank calls one server, tells it where it listens, and gets the whole peer table back.
//
// The server is gathering, then has answered, then stops. It answers once, and all ranks get the
// same answer: the peer table when the last has joined, or else the first failure. A rank with
// another job's id is refused alone. After a failure it lingers, to tell those that are still on
// their way. After a peer table it takes nobody: a rank that calls then retries, and reaches the
// next job's server. In a large job the answer travels down a tree: see rendezvous_tree.h.
//
// A rank that does not start from root info also holds a lock, a Unix socket named after its job
// and rank. A second process that finds the lock taken calls the holder, and both fail.
#pragma once

#include "hccl/hccl_types.h"
#include "hcomm/bootstrap/peer_table.h"
#include "hcomm/bootstrap/rendezvous_spec.h"
#include "hcomm/config/settings.h"

namespace hcclx::bootstrap {

// Starts a server on a thread of its own, and writes its address and secret into `info`.
absl::Status CreateRootInfo(const Settings& settings, HcclRootInfo& info);

// These block until all ranks have come, for at most HCCL_CONNECT_TIMEOUT.
absl::StatusOr<BootstrapResult> JoinByRootInfo(const HcclRootInfo& info, uint32_t rank,
                                               uint32_t size, int32_t device,
                                               const Settings& settings, JoinOptions options = {});
absl::StatusOr<BootstrapResult> JoinBySpec(const RendezvousSpec& rendezvous, int32_t device,
                                           const Settings& settings);

}  // namespace hcclx::bootstrap
