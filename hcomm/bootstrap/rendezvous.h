// Every rank calls one server, tells it where it listens, and gets the whole roster back.
//
// The server is gathering, then has answered, then stops. It answers once, and all ranks get the
// same answer: the roster when the last has joined, or else the first failure. A rank with another
// job's id is refused alone. After a failure it lingers, to tell those that are still on their way.
// After a roster it takes nobody: a rank that calls then retries, and reaches the next job's
// server.
//
// A rank that does not start from root info also holds a lock, a Unix socket named after its job
// and rank. A second process that finds the lock taken calls the holder, and both fail.
#pragma once

#include <string>

#include "base/settings.h"
#include "hccl/hccl_types.h"
#include "hcomm/bootstrap/meeting.h"
#include "hcomm/bootstrap/roster.h"

namespace hcclx {

// Starts a server on a thread of its own, and writes its address and secret into `info`.
absl::Status CreateRootInfo(const Settings& settings, HcclRootInfo& info);

// These block until all ranks have come, for at most HCCL_CONNECT_TIMEOUT.
absl::StatusOr<Seat> JoinByRootInfo(const HcclRootInfo& info, uint32_t rank, uint32_t size,
                                    int32_t device, const Settings& settings);
absl::StatusOr<Seat> JoinMeeting(const Meeting& meeting, int32_t device, const Settings& settings);

}  // namespace hcclx
