// Creating, finding and destroying communicators by the handles that the C interface gives out.
#pragma once

#include <functional>

#include "hccl/hccl.h"
#include "hcomm/bootstrap/rendezvous.h"
#include "hcomm/comm/communicator.h"

namespace hcclx::comm {

// Blocks until the ranks have met.
using Join = std::function<absl::StatusOr<bootstrap::BootstrapResult>(int32_t device,
                                                                      const Settings& settings)>;
Join JoinAt(const bootstrap::RendezvousSpec& rendezvous);

absl::StatusOr<HcclComm> CreateComm(const Join& join, uint32_t rank, CommConfig config,
                                    const std::shared_ptr<Context>& context);
absl::StatusOr<HcclComm> CreateSubComm(Communicator& parent, std::span<const uint32_t> ranks,
                                       uint64_t id, CommConfig config);
// Null is no error.
absl::Status DestroyComm(HcclComm comm);

absl::StatusOr<std::shared_ptr<Communicator>> FindComm(HcclComm comm);
// The error for a handle that names no communicator.
absl::Status UnknownComm(HcclComm comm);

void RegisterStateCallback(const char* name, HcclCommStateCallback callback, void* argument);
absl::Status RunStateCallbacks(HcclComm comm, HcclCommStatePhase phase);

}  // namespace hcclx::comm
