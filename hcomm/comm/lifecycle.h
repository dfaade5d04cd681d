// Creating, finding and destroying communicators by the handles that the C interface gives out.
#pragma once

#include <functional>

#include "hccl/hccl.h"
#include "hcomm/bootstrap/rendezvous.h"
#include "hcomm/comm/communicator.h"

namespace hcclx::comm {

// Blocks until the ranks have met.
using Join = std::function<absl::StatusOr<bootstrap::BootstrapResult>(
    int32_t device, const Settings& settings, const bootstrap::RunningJobs& running_jobs)>;
Join JoinAt(const bootstrap::RendezvousSpec& rendezvous);

// If all the ranks already share a job, the communicator runs on that job's control service.
absl::StatusOr<HcclComm> CreateComm(const Join& join, uint32_t rank, CommConfig config,
                                    const std::shared_ptr<Context>& context);
absl::StatusOr<HcclComm> CreateSubComm(Communicator& parent, std::span<const uint32_t> ranks,
                                       uint64_t id, CommConfig config);
// The two sides of growing to `size` ranks, as hcclx_grow.h describes them.
absl::StatusOr<HcclComm> GrowComm(Communicator& old, uint32_t size, const HcclRootInfo& info,
                                  Duration timeout);
absl::StatusOr<HcclComm> JoinGrowingComm(uint32_t size, const HcclRootInfo& info, uint32_t rank,
                                         Duration timeout, CommConfig config,
                                         const std::shared_ptr<Context>& context);
// Null is no error.
absl::Status DestroyComm(HcclComm comm);

absl::StatusOr<std::shared_ptr<Communicator>> FindComm(HcclComm comm);
// The error for a handle that names no communicator.
absl::Status UnknownComm(HcclComm comm);

void RegisterStateCallback(const char* name, HcclCommStateCallback callback, void* argument);
absl::Status RunStateCallbacks(HcclComm comm, HcclCommStatePhase phase);

}  // namespace hcclx::comm
