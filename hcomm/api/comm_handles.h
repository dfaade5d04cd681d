// From communicators to the handles and names that the C interface knows them by.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/settings.h"
#include "hcomm/bootstrap/meeting.h"

namespace hcclx {

class Communicator;

// Joins the meeting on the calling thread's device. An empty name is made up.
absl::StatusOr<HcclComm> CreateComm(const Meeting& meeting, const Settings& settings,
                                    const std::string& name);

// Each rank's server, numbered from 0 in the order of their lowest ranks.
absl::StatusOr<std::vector<uint32_t>> ServersOfComm(HcclComm comm);

// The error for a handle that names no communicator.
absl::Status UnknownComm(HcclComm comm);

absl::StatusOr<std::shared_ptr<Communicator>> FindComm(HcclComm comm);

// Drops the memory handles and windows of a destroyed communicator.
void ForgetRegistrations(HcclComm comm);

}  // namespace hcclx
