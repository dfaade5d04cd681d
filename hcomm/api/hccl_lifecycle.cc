// Creating, naming, resuming and destroying communicators.
#include <cstring>
#include <numeric>
#include <set>

#include "base/hash.h"
#include "base/text.h"
#include "hccl/hcclx.h"
#include "hcomm/api/boundary.h"
#include "hcomm/api/comm_handles.h"
#include "hcomm/bootstrap/rendezvous.h"
#include "hcomm/comm/communicator.h"

namespace hcclx {
namespace {

constexpr uint64_t kNoSubComm = 0xFFFFFFFF;
constexpr size_t kLongestCallbackName = 160;

using Join = std::function<absl::StatusOr<Seat>(int32_t device, const Settings& settings)>;

struct StateCallbacks {
  std::mutex mutex;
  std::map<std::string, std::pair<HcclCommStateCallback, void*>> by_name;
};

absl::Status Announce(HcclComm comm, HcclCommStatePhase phase) {
  auto& callbacks = ProcessWide<StateCallbacks>();
  std::unique_lock lock(callbacks.mutex);
  const auto by_name = callbacks.by_name;
  lock.unlock();
  absl::Status status;
  for (const auto& [name, callback] : by_name) {
    if (const HcclResult code = callback.first(comm, phase, callback.second);
        code != HCCL_SUCCESS) {
      status.Update(Error(code, "state callback ", Quoted(name), " returned ", code));
    }
  }
  return status;
}

// Ranks may share a device here, so one name may stand for several of them.
absl::Status CheckNameIsFree(const std::string& name, int32_t device, uint32_t job_rank) {
  for (const auto& [handle, comm] : Communicators::All()) {
    if (comm->name() == name && comm->binding().device() == device &&
        comm->job_rank() == job_rank) {
      return Error(HCCL_E_PARA, "communicator ", Quoted(name), " already exists on device ", device,
                   "; destroy it first, or give this one another hcclCommName");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<HcclComm> Found(const Join& join, uint32_t rank, Options options,
                               const Binding& binding) {
  HCCLX_RETURN_IF_ERROR(CheckNameIsFree(options.name, binding.device(), rank));
  Settings& settings = options.settings;
  HCCLX_ASSIGN_OR_RETURN(Seat seat, join(binding.physical_device(), settings));
  const Roster& roster = seat.roster;
  settings.buffer_bytes = roster.buffer_bytes;
  Membership membership = {.id = roster.job,
                           .name = options.name,
                           .job_ranks = std::vector<uint32_t>(roster.members.size()),
                           .rank = roster.rank};
  if (options.name.empty()) membership.name = absl::StrCat("comm_", absl::Hex(roster.job >> 32));
  std::iota(membership.job_ranks.begin(), membership.job_ranks.end(), 0);
  HCCLX_ASSIGN_OR_RETURN(auto node, Node::Start(std::move(seat), settings));
  HCCLX_ASSIGN_OR_RETURN(
      auto comm, Communicator::Create(std::move(node), std::move(membership), settings, binding));
  return Communicators::Add(std::move(comm));
}

// Inside a group the call waits for the group's end, so that one thread can create several ranks.
absl::Status FoundNowOrLater(const Join& join, uint32_t rank, const Options& options,
                             HcclComm* comm) {
  HCCLX_ASSIGN_OR_RETURN(const Binding binding, Binding::OfThisThread());
  const auto found = [=]() -> absl::Status {
    HCCLX_ASSIGN_OR_RETURN(*comm, Found(join, rank, options, binding));
    return absl::OkStatus();
  };
  Group* group = Group::Open();
  if (group == nullptr) return found();
  group->AddBlocking(found);
  return absl::OkStatus();
}

Join JoinAt(const Meeting& meeting) {
  return [=](int32_t device, const Settings& settings) {
    return JoinMeeting(meeting, device, settings);
  };
}

absl::Status InitRootInfo(uint32_t ranks, const HcclRootInfo* rootInfo, uint32_t rank,
                          const HcclCommConfig* config, HcclComm* comm) {
  if (rank >= ranks) {
    return Error(HCCL_E_PARA, "rank ", rank, " is not below nRanks, which is ", ranks);
  }
  HCCLX_REQUIRE(rootInfo);
  HCCLX_REQUIRE(comm);
  HCCLX_ASSIGN_OR_RETURN(const Options options, ReadOptions(config));
  const auto join = [=, info = *rootInfo](int32_t device, const Settings& settings) {
    return JoinByRootInfo(info, rank, ranks, device, settings);
  };
  return FoundNowOrLater(join, rank, options, comm);
}

absl::Status InitClusterInfo(const char* clusterInfo, uint32_t rank, const HcclCommConfig* config,
                             HcclComm* comm) {
  HCCLX_REQUIRE(clusterInfo);
  HCCLX_REQUIRE(comm);
  HCCLX_ASSIGN_OR_RETURN(Options options, ReadOptions(config));
  HCCLX_ASSIGN_OR_RETURN(const RankTable table,
                         LoadRankTable(clusterInfo, options.settings.connect_timeout));
  HCCLX_ASSIGN_OR_RETURN(const Meeting meeting, MeetingFromTable(table, rank, options.settings));
  if (options.name.empty()) options.name = absl::StrCat("table_", meeting.job.substr(0, 8));
  return FoundNowOrLater(JoinAt(meeting), rank, options, comm);
}

absl::Status InitAll(std::span<const int32_t> devices, std::span<HcclComm> comms) {
  if (devices.empty() || std::set(devices.begin(), devices.end()).size() < devices.size()) {
    return Error(HCCL_E_PARA, "devices must list at least one device, and none twice");
  }
  HCCLX_ASSIGN_OR_RETURN(const uint32_t available, DeviceCount());
  for (const int32_t device : devices) {
    if (static_cast<uint32_t>(device) < available) continue;
    return Error(HCCL_E_PARA, "there is no device ", device, "; HCCLX_DEVICE_COUNT and ",
                 "ASCEND_RT_VISIBLE_DEVICES leave ", available);
  }
  HCCLX_ASSIGN_OR_RETURN(const Options options, ReadOptions(nullptr));
  Meeting meeting = {.size = static_cast<uint32_t>(devices.size()),
                     .job = absl::StrCat(RandomId())};
  std::ranges::fill(comms, nullptr);
  Group group;
  for (; meeting.rank < meeting.size; ++meeting.rank) {
    group.AddBlocking([&, meeting]() -> absl::Status {
      const int32_t device = devices[meeting.rank];
      HCCLX_RETURN_IF_ERROR(SetDevice(device));
      HCCLX_ASSIGN_OR_RETURN(const Binding binding, Binding::OfThisThread());
      HCCLX_RETURN_IF_ERROR(ResetDevice(device, /*force=*/false));
      HCCLX_ASSIGN_OR_RETURN(comms[meeting.rank],
                             Found(JoinAt(meeting), meeting.rank, options, binding));
      return absl::OkStatus();
    });
  }
  absl::Status status = group.Submit();
  if (!status.ok()) {
    for (HcclComm& comm : comms) HcclCommDestroy(std::exchange(comm, nullptr));
  }
  return status;
}

absl::Status CreateSubComm(Communicator& parent, std::span<const uint32_t> ranks, uint64_t id,
                           uint32_t rank, const HcclCommConfig& config, HcclComm& sub) {
  if (ranks[rank] != parent.rank()) {
    return Error(HCCL_E_PARA, "rankIds[", rank, "] is ", ranks[rank], ", but the caller is rank ",
                 parent.rank(), "; subCommRankId must be its index in rankIds");
  }
  Options options = {parent.settings()};
  HCCLX_RETURN_IF_ERROR(ApplyConfig(config, options));
  if (options.name.empty()) {
    const std::string suffix = absl::StrCat("_sub_", id);
    options.name = parent.name().substr(0, COMM_NAME_MAX_LENGTH - 1 - suffix.size()) + suffix;
  }
  HCCLX_RETURN_IF_ERROR(
      CheckNameIsFree(options.name, parent.binding().device(), parent.job_rank()));
  HCCLX_ASSIGN_OR_RETURN(auto child, parent.Split(ranks, id, options));
  sub = Communicators::Add(std::move(child));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<HcclComm> CreateComm(const Meeting& meeting, const Settings& settings,
                                    const std::string& name) {
  HCCLX_ASSIGN_OR_RETURN(const Binding binding, Binding::OfThisThread());
  return Found(JoinAt(meeting), meeting.rank, {settings, name}, binding);
}

extern "C" {

HcclResult HcclGetRootInfo(HcclRootInfo* rootInfo) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(rootInfo);
    HCCLX_ASSIGN_OR_RETURN(const Settings settings, ReadSettings());
    return CreateRootInfo(settings, *rootInfo);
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
    HCCLX_ASSIGN_OR_RETURN(const Options options, ReadOptions(nullptr));
    HCCLX_ASSIGN_OR_RETURN(const Launch launch, LaunchFromEnvironment(options.settings));
    if (!RequireContext().ok()) {
      HCCLX_ASSIGN_OR_RETURN(const uint32_t devices, DeviceCount());
      HCCLX_RETURN_IF_ERROR(SetDevice(launch.local_rank % std::max(devices, 1U)));
    }
    return FoundNowOrLater(JoinAt(launch.meeting), launch.meeting.rank, options, comm);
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
    HCCLX_ASSIGN_OR_RETURN(const auto parent, FindComm(*comm));
    return CreateSubComm(*parent, {rankIds, rankNum}, subCommId, subCommRankId, *config, *subComm);
  });
}

HcclResult HcclxCommShrink(HcclComm comm, int32_t timeoutMs, HcclComm* out) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_ASSIGN_OR_RETURN(const auto old, FindComm(comm));
    HCCLX_REQUIRE(out);
    if (timeoutMs < -1) return Error(HCCL_E_PARA, "timeoutMs is ", timeoutMs, ", below -1");
    const Duration timeout =
        timeoutMs == -1 ? old->settings().connect_timeout : std::chrono::milliseconds(timeoutMs);
    HCCLX_ASSIGN_OR_RETURN(auto shrunk, old->Shrink(timeout));
    *out = Communicators::Add(std::move(shrunk));
    return absl::OkStatus();
  });
}

HcclResult HcclCommDestroy(HcclComm comm) {
  return HcclCall(__func__, [&]() -> absl::Status {
    if (comm == nullptr) return absl::OkStatus();
    HCCLX_ASSIGN_OR_RETURN(const auto communicator, FindComm(comm));
    HCCLX_ASSIGN_OR_RETURN(const auto bound, ScopedBinding::Enter(communicator->binding()));
    if (!communicator->ClaimDestruction()) return UnknownComm(comm);
    absl::Status status = Announce(comm, HCCL_COMM_STATE_PHASE_DESTROY_PRE);
    // The handle outlasts the wait, which HcclxCommAbort can then end.
    status.Update(communicator->Close());
    Communicators::Remove(comm);
    ForgetRegistrations(comm);
    status.Update(Announce(comm, HCCL_COMM_STATE_PHASE_DESTROY_POST));
    return status;
  });
}

HcclResult HcclCommSuspend(HcclComm comm) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_ASSIGN_OR_RETURN(const auto communicator, FindComm(comm));
    communicator->Suspend();
    return absl::OkStatus();
  });
}

HcclResult HcclCommResume(HcclComm comm) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_ASSIGN_OR_RETURN(const auto communicator, FindComm(comm));
    HCCLX_RETURN_IF_ERROR(Announce(comm, HCCL_COMM_STATE_PHASE_RESUME_PRE));
    HCCLX_RETURN_IF_ERROR(communicator->Resume());
    return Announce(comm, HCCL_COMM_STATE_PHASE_RESUME_POST);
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
    auto& callbacks = ProcessWide<StateCallbacks>();
    const std::lock_guard lock(callbacks.mutex);
    callbacks.by_name[regName] = {callback, args};
    return absl::OkStatus();
  });
}

}  // extern "C"
}  // namespace hcclx
