#include "hcomm/comm/lifecycle.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "base/text.h"
#include "device/check/mode.h"
#include "device/check/race_checker.h"

namespace hcclx::comm {
namespace {

struct StateCallbacks {
  std::mutex mutex;
  std::map<std::string, std::pair<HcclCommStateCallback, void*>> by_name;
};

// Ranks may share a device here, so one name may stand for several of them.
absl::Status CheckNameIsFree(const std::string& name, int32_t device, uint32_t origin_rank) {
  for (const auto& [handle, comm] : Communicators::All()) {
    if (comm->name() == name && comm->context()->device == device &&
        comm->origin_rank() == origin_rank) {
      return Error(HCCL_E_PARA, "communicator ", Quoted(name), " already exists on device ", device,
                   "; destroy it first, or give this one another hcclCommName");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckOneRankPerDevice(const bootstrap::PeerTable& peer_table) {
  std::map<std::tuple<std::string, std::string, int32_t>, uint32_t> ranks;
  for (const bootstrap::Member& member : peer_table.members) {
    const transport::Endpoint& place = member.endpoint;
    const auto [first, added] =
        ranks.try_emplace({place.server, place.host_id, member.device}, place.rank);
    if (added) continue;
    return Error(HCCL_E_PARA, "ranks ", first->second, " and ", place.rank, " are both on device ",
                 member.device, " of host ", Printable(member.host_name),
                 ", and the chip takes one rank of a communicator; set a different device on each "
                 "first, and raise HCCLX_DEVICE_COUNT if there are too few");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Communicator>> Meet(const Join& join, CommConfig config,
                                                   const std::shared_ptr<Context>& context) {
  const auto services = ControlService::Shareable(context->physical_device, config);
  bootstrap::RunningJobs running_jobs;
  for (const auto& [job, service] : services) running_jobs[job] = service->peer_table().rank;
  HCCLX_ASSIGN_OR_RETURN(bootstrap::BootstrapResult bootstrap,
                         join(context->physical_device, config, running_jobs));
  const bootstrap::PeerTable& peer_table = bootstrap.peer_table;
  if (device::Checking()) {
    HCCLX_RETURN_IF_ERROR(CheckOneRankPerDevice(peer_table));
    device::NoteRankOn(context->device);
  }
  config.buffer_bytes = peer_table.buffer_bytes;
  Membership membership = {.id = peer_table.job,
                           .name = config.name,
                           .job_ranks = bootstrap.running_ranks,
                           .rank = peer_table.rank};
  if (config.name.empty()) membership.name = absl::StrCat("comm_", absl::Hex(peer_table.job >> 32));
  if (membership.job_ranks.empty()) {
    membership.job_ranks.resize(peer_table.members.size());
    std::iota(membership.job_ranks.begin(), membership.job_ranks.end(), 0);
    HCCLX_ASSIGN_OR_RETURN(auto service, ControlService::Start(std::move(bootstrap), config));
    return Communicator::Create(service, std::move(membership), config, context);
  }
  const auto running = services.find(bootstrap.running_job);
  if (running == services.end() || membership.job_ranks.size() != peer_table.members.size() ||
      std::ranges::max(membership.job_ranks) >= running->second->peer_table().members.size()) {
    return Error(HCCL_E_NETWORK, "the rendezvous named a job that this rank is not in");
  }
  return Communicator::Create(running->second, std::move(membership), config, context);
}

// A grown job is always a new one, in which a rank that was given up may take part again.
Join JoinNewJob(const HcclRootInfo& info, uint32_t rank, uint32_t size,
                const std::function<absl::Status()>& check, Duration timeout) {
  return [=](int32_t device, Settings settings, const bootstrap::RunningJobs&) {
    settings.connect_timeout = timeout;
    return bootstrap::JoinByRootInfo(info, rank, size, device, settings, {.check = check});
  };
}

}  // namespace

Join JoinAt(const bootstrap::RendezvousSpec& rendezvous) {
  return [=](int32_t device, const Settings& settings, const bootstrap::RunningJobs&) {
    return bootstrap::JoinBySpec(rendezvous, device, settings);
  };
}

absl::StatusOr<HcclComm> CreateComm(const Join& join, uint32_t rank, CommConfig config,
                                    const std::shared_ptr<Context>& context) {
  HCCLX_RETURN_IF_ERROR(CheckNameIsFree(config.name, context->device, rank));
  HCCLX_ASSIGN_OR_RETURN(auto comm, Meet(join, std::move(config), context));
  return Communicators::Add(std::move(comm));
}

absl::StatusOr<HcclComm> GrowComm(Communicator& old, uint32_t size, const HcclRootInfo& info,
                                  Duration timeout) {
  CommConfig config = old.config();
  config.name.clear();
  const auto meet = [&](const std::function<absl::Status()>& check) {
    const Join join = JoinNewJob(info, old.rank(), size, check, timeout);
    return Meet(join, config, old.context());
  };
  HCCLX_ASSIGN_OR_RETURN(auto comm, old.Grow(meet, timeout));
  return Communicators::Add(std::move(comm));
}

absl::StatusOr<HcclComm> JoinGrowingComm(uint32_t size, const HcclRootInfo& info, uint32_t rank,
                                         Duration timeout, CommConfig config,
                                         const std::shared_ptr<Context>& context) {
  HCCLX_RETURN_IF_ERROR(CheckNameIsFree(config.name, context->device, rank));
  HCCLX_ASSIGN_OR_RETURN(
      auto comm, Meet(JoinNewJob(info, rank, size, nullptr, timeout), std::move(config), context));
  HCCLX_RETURN_IF_ERROR(comm->ConfirmGrowth(timeout));
  return Communicators::Add(std::move(comm));
}

absl::StatusOr<HcclComm> CreateSubComm(Communicator& parent, std::span<const uint32_t> ranks,
                                       uint64_t id, CommConfig config) {
  if (config.name.empty()) {
    const std::string suffix = absl::StrCat("_sub_", id);
    config.name = parent.name().substr(0, COMM_NAME_MAX_LENGTH - 1 - suffix.size()) + suffix;
  }
  HCCLX_RETURN_IF_ERROR(
      CheckNameIsFree(config.name, parent.context()->device, parent.origin_rank()));
  HCCLX_ASSIGN_OR_RETURN(auto child, parent.Split(ranks, id, std::move(config)));
  return Communicators::Add(std::move(child));
}

absl::Status DestroyComm(HcclComm comm) {
  if (comm == nullptr) return absl::OkStatus();
  HCCLX_ASSIGN_OR_RETURN(const auto communicator, FindComm(comm));
  const context::ScopedBinding bound(communicator->context());
  if (!communicator->ClaimDestruction()) return UnknownComm(comm);
  absl::Status status = RunStateCallbacks(comm, HCCL_COMM_STATE_PHASE_DESTROY_PRE);
  // The handle outlasts the wait, which HcclxCommAbort can then end.
  status.Update(communicator->Close());
  Communicators::Remove(comm);
  status.Update(RunStateCallbacks(comm, HCCL_COMM_STATE_PHASE_DESTROY_POST));
  return status;
}

absl::StatusOr<std::shared_ptr<Communicator>> FindComm(HcclComm comm) {
  if (auto communicator = Communicators::Find(comm)) return communicator;
  return UnknownComm(comm);
}

absl::Status UnknownComm(HcclComm comm) {
  if (comm == nullptr) return Error(HCCL_E_PTR, "comm is null");
  return Error(HCCL_E_PARA, "comm is not a communicator of this process, or has been destroyed");
}

void RegisterStateCallback(const char* name, HcclCommStateCallback callback, void* argument) {
  auto& callbacks = ProcessWide<StateCallbacks>();
  const std::lock_guard lock(callbacks.mutex);
  callbacks.by_name[name] = {callback, argument};
}

absl::Status RunStateCallbacks(HcclComm comm, HcclCommStatePhase phase) {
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

}  // namespace hcclx::comm
