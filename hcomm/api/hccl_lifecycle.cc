// Creating, naming, resuming and destroying communicators.
#include <cstring>
#include <set>

#include "base/hash.h"
#include "base/text.h"
#include "hccl/hcclx.h"
#include "hcomm/api/comm_call.h"

namespace hcclx::api {
namespace {

constexpr uint64_t kNoSubComm = 0xFFFFFFFF;
constexpr size_t kLongestCallbackName = 160;

// Inside a group the call waits for the group's end, so that one thread can create several ranks.
absl::Status CreateNowOrInBatch(const comm::Join& join, uint32_t rank,
                                const config::CommConfig& config, HcclComm* comm) {
  HCCLX_ASSIGN_OR_RETURN(const auto context, context::CurrentContext());
  const auto create = [=]() -> absl::Status {
    return Assign(*comm, comm::CreateComm(join, rank, config, context));
  };
  CallBatch* batch = CallBatch::Current();
  if (batch == nullptr) return create();
  batch->AddBlocking(create);
  return absl::OkStatus();
}

absl::Status InitRootInfo(uint32_t ranks, const HcclRootInfo* rootInfo, uint32_t rank,
                          const HcclCommConfig* given, HcclComm* comm) {
  if (rank >= ranks) {
    return Error(HCCL_E_PARA, "rank ", rank, " is not below nRanks, which is ", ranks);
  }
  HCCLX_REQUIRE(rootInfo);
  HCCLX_REQUIRE(comm);
  HCCLX_ASSIGN_OR_RETURN(const config::CommConfig config, config::ReadCommConfig(given));
  const auto join = [=, info = *rootInfo](int32_t device, const config::Settings& settings,
                                          const bootstrap::RunningJobs& running_jobs) {
    return bootstrap::JoinByRootInfo(info, rank, ranks, device, settings, {running_jobs});
  };
  return CreateNowOrInBatch(join, rank, config, comm);
}

absl::Status InitClusterInfo(const char* clusterInfo, uint32_t rank, const HcclCommConfig* given,
                             HcclComm* comm) {
  HCCLX_REQUIRE(clusterInfo);
  HCCLX_REQUIRE(comm);
  HCCLX_ASSIGN_OR_RETURN(config::CommConfig config, config::ReadCommConfig(given));
  HCCLX_ASSIGN_OR_RETURN(const bootstrap::RankTable table,
                         bootstrap::LoadRankTable(clusterInfo, config.connect_timeout));
  HCCLX_ASSIGN_OR_RETURN(const bootstrap::RendezvousSpec rendezvous,
                         bootstrap::RendezvousFromTable(table, rank, config));
  if (config.name.empty()) config.name = absl::StrCat("table_", rendezvous.job.substr(0, 8));
  return CreateNowOrInBatch(comm::JoinAt(rendezvous), rank, config, comm);
}

absl::Status InitAll(std::span<const int32_t> devices, std::span<HcclComm> comms) {
  if (devices.empty() || std::set(devices.begin(), devices.end()).size() < devices.size()) {
    return Error(HCCL_E_PARA, "devices must list at least one device, and none twice");
  }
  HCCLX_ASSIGN_OR_RETURN(const uint32_t available, context::DeviceCount());
  for (const int32_t device : devices) {
    if (static_cast<uint32_t>(device) < available) continue;
    return Error(HCCL_E_PARA, "there is no device ", device, "; HCCLX_DEVICE_COUNT and ",
                 "ASCEND_RT_VISIBLE_DEVICES leave ", available);
  }
  HCCLX_ASSIGN_OR_RETURN(const config::CommConfig config, config::ReadCommConfig());
  bootstrap::RendezvousSpec rendezvous = {.size = static_cast<uint32_t>(devices.size()),
                                          .job = absl::StrCat(RandomId())};
  std::ranges::fill(comms, nullptr);
  CallBatch batch;
  for (; rendezvous.rank < rendezvous.size; ++rendezvous.rank) {
    batch.AddBlocking([&, rendezvous]() -> absl::Status {
      const int32_t device = devices[rendezvous.rank];
      HCCLX_RETURN_IF_ERROR(context::SetDevice(device));
      HCCLX_ASSIGN_OR_RETURN(const auto context, context::CurrentContext());
      HCCLX_RETURN_IF_ERROR(context::ResetDevice(device, /*force=*/false));
      return Assign(comms[rendezvous.rank],
                    comm::CreateComm(comm::JoinAt(rendezvous), rendezvous.rank, config, context));
    });
  }
  absl::Status status = batch.Submit();
  if (!status.ok()) {
    for (HcclComm& comm : comms) comm::DestroyComm(std::exchange(comm, nullptr)).IgnoreError();
  }
  return status;
}

}  // namespace

extern "C" {

HcclResult HcclGetRootInfo(HcclRootInfo* rootInfo) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(rootInfo);
    HCCLX_ASSIGN_OR_RETURN(const config::Settings settings, config::ReadSettings());
    return bootstrap::CreateRootInfo(settings, *rootInfo);
  });
}

HcclResult HcclCommInitRootInfo(uint32_t nRanks, const HcclRootInfo* rootInfo, uint32_t rank,
                                HcclComm* comm) {
  return HcclCall(__func__, [&] { return InitRootInfo(nRanks, rootInfo, rank, nullptr, comm); });
}

HcclResult HcclCommInitRootInfoConfig(uint32_t nRanks, const HcclRootInfo* rootInfo, uint32_t rank,
                                      const HcclCommConfig* config, HcclComm* comm) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(config);
    return InitRootInfo(nRanks, rootInfo, rank, config, comm);
  });
}

HcclResult HcclCommInitClusterInfo(const char* clusterInfo, uint32_t rank, HcclComm* comm) {
  return HcclCall(__func__, [&] { return InitClusterInfo(clusterInfo, rank, nullptr, comm); });
}

HcclResult HcclCommInitClusterInfoConfig(const char* clusterInfo, uint32_t rank,
                                         HcclCommConfig* config, HcclComm* comm) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(config);
    return InitClusterInfo(clusterInfo, rank, config, comm);
  });
}

HcclResult HcclCommInitAll(uint32_t ndev, int32_t* devices, HcclComm* comms) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(devices);
    HCCLX_REQUIRE(comms);
    return InitAll({devices, ndev}, {comms, ndev});
  });
}

HcclResult HcclxCommInitFromEnv(HcclComm* comm) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(comm);
    HCCLX_ASSIGN_OR_RETURN(const config::CommConfig config, config::ReadCommConfig());
    HCCLX_ASSIGN_OR_RETURN(const bootstrap::Launch launch,
                           bootstrap::LaunchFromEnvironment(config));
    if (!context::RequireContext().ok()) {
      HCCLX_ASSIGN_OR_RETURN(const uint32_t devices, context::DeviceCount());
      HCCLX_RETURN_IF_ERROR(context::SetDevice(launch.local_rank % std::max(devices, 1U)));
    }
    return CreateNowOrInBatch(comm::JoinAt(launch.rendezvous), launch.rendezvous.rank, config,
                              comm);
  });
}

HcclResult HcclCreateSubCommConfig(HcclComm* comm, uint32_t rankNum, uint32_t* rankIds,
                                   uint64_t subCommId, uint32_t subCommRankId,
                                   HcclCommConfig* config, HcclComm* subComm) {
  return HcclCall(__func__, [&]() -> absl::Status {
    if (rankIds == nullptr && subCommId == kNoSubComm) return absl::OkStatus();
    if (rankIds == nullptr || subCommId == kNoSubComm) {
      return Error(HCCL_E_PARA, "a rank that takes no part passes both a null rankIds and ",
                   "subCommId 0xFFFFFFFF, and a member passes neither");
    }
    if (subCommRankId >= rankNum) {
      return Error(HCCL_E_PARA, "subCommRankId ", subCommRankId, " is not below rankNum, which is ",
                   rankNum);
    }
    HCCLX_REQUIRE(comm);
    HCCLX_REQUIRE(config);
    HCCLX_REQUIRE(subComm);
    HCCLX_ASSIGN_OR_RETURN(const auto parent, comm::FindComm(*comm));
    if (rankIds[subCommRankId] != parent->rank()) {
      return Error(HCCL_E_PARA, "rankIds[", subCommRankId, "] is ", rankIds[subCommRankId],
                   ", but the caller is rank ", parent->rank(),
                   "; subCommRankId must be its index in rankIds");
    }
    config::CommConfig own = parent->config();
    own.name.clear();
    HCCLX_RETURN_IF_ERROR(config::ApplyConfig(*config, own));
    return Assign(*subComm,
                  comm::CreateSubComm(*parent, {rankIds, rankNum}, subCommId, std::move(own)));
  });
}

HcclResult HcclCommDestroy(HcclComm comm) {
  return HcclCall(__func__, [&] { return comm::DestroyComm(comm); });
}

HcclResult HcclCommSuspend(HcclComm comm) {
  return OnComm(__func__, comm, [&](Communicator& communicator) {
    communicator.Suspend();
    return absl::OkStatus();
  });
}

HcclResult HcclCommResume(HcclComm comm) {
  return OnComm(__func__, comm, [&](Communicator& communicator) {
    HCCLX_RETURN_IF_ERROR(comm::RunStateCallbacks(comm, HCCL_COMM_STATE_PHASE_RESUME_PRE));
    HCCLX_RETURN_IF_ERROR(communicator.Resume());
    return comm::RunStateCallbacks(comm, HCCL_COMM_STATE_PHASE_RESUME_POST);
  });
}

HcclResult HcclCommRegCommStateCallback(const char* regName, HcclCommStateCallback callback,
                                        void* args) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(regName);
    HCCLX_REQUIRE(callback);
    if (*regName == '\0' || strnlen(regName, kLongestCallbackName + 1) > kLongestCallbackName) {
      return Error(HCCL_E_PARA, "regName must have 1 to ", kLongestCallbackName, " bytes");
    }
    comm::RegisterStateCallback(regName, callback, args);
    return absl::OkStatus();
  });
}

}  // extern "C"
}  // namespace hcclx::api
