// An entry point whose first argument to check is a communicator.
#pragma once

#include "hcomm/api/boundary.h"
#include "hcomm/comm/lifecycle.h"

namespace hcclx::api {

using comm::CallBatch;
using comm::CollectiveArguments;
using comm::Communicator;

template <typename Body>
HcclResult OnComm(const char* function, HcclComm comm, Body body) {
  return HcclCall(function, [&]() -> absl::Status {
    HCCLX_ASSIGN_OR_RETURN(const auto communicator, comm::FindComm(comm));
    return body(*communicator);
  });
}

}  // namespace hcclx::api
