#include "hcomm/graph/hcom_world.h"

#include <algorithm>
#include <numeric>
#include <string_view>
#include <utility>

#include "base/hash.h"
#include "base/lifetime.h"
#include "base/text.h"
#include "hcomm/comm/lifecycle.h"

namespace hcclx::graph {
namespace {

const char* OrWorld(const char* group) { return group == nullptr ? HCCL_WORLD_GROUP : group; }

bool IsWorld(const char* group) { return std::string_view(OrWorld(group)) == HCCL_WORLD_GROUP; }

absl::Status NoSuchGroup(const char* group) {
  return Error(HCCL_E_NOT_FOUND, "there is no group ", Quoted(group),
               "; create it with HcomCreateGroup");
}

absl::Status CheckNewGroup(const std::string& name, std::vector<uint32_t> ranks) {
  if (name.empty() || name.size() > HCOM_GROUP_NAME_MAX_LENGTH) {
    return Error(HCCL_E_PARA, "the group's name has ", name.size(),
                 " characters but must have from 1 to ", HCOM_GROUP_NAME_MAX_LENGTH);
  }
  if (name == HCCL_WORLD_GROUP) {
    return Error(HCCL_E_PARA, HCCL_WORLD_GROUP " is made by initialisation; choose another name");
  }
  if (ranks.empty()) return Error(HCCL_E_PARA, "group ", Quoted(name), " has no ranks");
  std::ranges::sort(ranks);
  if (const auto twice = std::ranges::adjacent_find(ranks); twice != ranks.end()) {
    return Error(HCCL_E_PARA, "group ", Quoted(name), " lists rank ", *twice, " twice");
  }
  return absl::OkStatus();
}

}  // namespace

HcomWorld& HcomWorld::Get() { return ProcessWide<HcomWorld>(); }

absl::Status HcomWorld::Create(const bootstrap::RendezvousSpec& rendezvous,
                               const config::Settings& settings) {
  const std::lock_guard lifecycle(lifecycle_mutex_);
  if (world_) {
    return Error(HCCL_E_UNAVAIL, "this process is already rank ", world_->rank,
                 " of " HCCL_WORLD_GROUP "; call HcomDestroy first");
  }
  World world;
  Groups groups = groups_;
  HCCLX_ASSIGN_OR_RETURN(const auto context, context::CurrentContext());
  HCCLX_ASSIGN_OR_RETURN(world.comm, comm::CreateComm(comm::JoinAt(rendezvous), rendezvous.rank,
                                                      {settings, HCCL_WORLD_GROUP}, context));
  if (absl::Status status = Populate(world, groups); !status.ok()) {
    DestroyComms(world.comm, groups).IgnoreError();
    return status;
  }
  const std::lock_guard lock(mutex_);
  world_ = std::move(world);
  groups_ = std::move(groups);
  return absl::OkStatus();
}

absl::Status HcomWorld::Populate(World& world, Groups& groups) {
  HCCLX_ASSIGN_OR_RETURN(const auto comm, comm::FindComm(world.comm));
  world.rank = comm->rank();
  HCCLX_ASSIGN_OR_RETURN(world.server_of_rank, comm->Servers());
  for (auto& [name, queued] : groups) HCCLX_RETURN_IF_ERROR(Join(world, name, queued));
  NamedGroup& everyone = groups[HCCL_WORLD_GROUP];
  everyone.comm = world.comm;
  everyone.ranks.resize(world.server_of_rank.size());
  std::iota(everyone.ranks.begin(), everyone.ranks.end(), 0);
  return absl::OkStatus();
}

absl::Status HcomWorld::Join(const World& world, const std::string& name, NamedGroup& group) {
  if (const uint32_t top = std::ranges::max(group.ranks); top >= world.server_of_rank.size()) {
    return Error(HCCL_E_PARA, "group ", Quoted(name), " lists rank ", top,
                 ", but the world's last rank is ", world.server_of_rank.size() - 1);
  }
  if (std::ranges::count(group.ranks, world.rank) == 0) return absl::OkStatus();
  HCCLX_ASSIGN_OR_RETURN(const auto parent, comm::FindComm(world.comm));
  config::CommConfig config = parent->config();
  config.name = name.substr(0, COMM_NAME_MAX_LENGTH - 1);
  // Members arrive at the same id with no exchange.
  return Assign(group.comm,
                comm::CreateSubComm(*parent, group.ranks, StableHash(name), std::move(config)));
}

absl::Status HcomWorld::DestroyComms(HcclComm world, const Groups& groups) {
  absl::Status status;
  for (const auto& [name, group] : groups) {
    if (group.comm != world) status.Update(comm::DestroyComm(group.comm));
  }
  status.Update(comm::DestroyComm(world));
  return status;
}

absl::Status HcomWorld::Destroy() {
  const std::lock_guard lifecycle(lifecycle_mutex_);
  std::unique_lock lock(mutex_);
  const std::optional<World> world = std::exchange(world_, std::nullopt);
  const Groups groups = std::exchange(groups_, {});
  splits_.clear();
  lock.unlock();
  return world ? DestroyComms(world->comm, groups) : absl::OkStatus();
}

bool HcomWorld::exists() {
  const std::lock_guard lock(mutex_);
  return world_.has_value();
}

absl::Status HcomWorld::CreateGroup(const char* group, std::vector<uint32_t> ranks) {
  const std::string name = OrWorld(group);
  HCCLX_RETURN_IF_ERROR(CheckNewGroup(name, ranks));
  const std::lock_guard lifecycle(lifecycle_mutex_);
  if (groups_.contains(name)) {
    return Error(HCCL_E_PARA, "group ", Quoted(name), " exists; call HcomDestroyGroup first");
  }
  NamedGroup created{std::move(ranks)};
  if (world_) HCCLX_RETURN_IF_ERROR(Join(*world_, name, created));
  const std::lock_guard lock(mutex_);
  groups_.emplace(name, std::move(created));
  return absl::OkStatus();
}

absl::Status HcomWorld::DestroyGroup(const char* group) {
  if (IsWorld(group)) return Error(HCCL_E_PARA, "only HcomDestroy destroys " HCCL_WORLD_GROUP);
  const std::lock_guard lifecycle(lifecycle_mutex_);
  std::unique_lock lock(mutex_);
  const auto removed = groups_.extract(group);
  splits_.erase(group);
  lock.unlock();
  return removed ? comm::DestroyComm(removed.mapped().comm) : NoSuchGroup(group);
}

absl::StatusOr<const HcomWorld::NamedGroup*> HcomWorld::Find(const char* group) const {
  if (!world_) {
    return Error(HCCL_E_UNAVAIL,
                 "Hcom is not initialised; call an HcomInit function, or give the GE plugin a rank "
                 "table or master info");
  }
  const auto found = groups_.find(std::string_view(OrWorld(group)));
  if (found == groups_.end()) return NoSuchGroup(group);
  return &found->second;
}

absl::StatusOr<HcclComm> HcomWorld::CommOf(const char* group) {
  const std::lock_guard lock(mutex_);
  HCCLX_ASSIGN_OR_RETURN(const NamedGroup* found, Find(group));
  if (found->comm == nullptr) {
    return Error(HCCL_E_PARA, "rank ", world_->rank, " is not in group ", Quoted(group));
  }
  return found->comm;
}

absl::StatusOr<HcomWorld::Members> HcomWorld::MembersOf(const char* group) {
  const std::lock_guard lock(mutex_);
  HCCLX_ASSIGN_OR_RETURN(const NamedGroup* found, Find(group));
  Members members{.ranks = found->ranks, .self = world_->rank};
  const std::vector<uint32_t>& server_of = world_->server_of_rank;
  for (const uint32_t rank : members.ranks) {
    if (server_of[rank] == server_of[members.self]) members.local_ranks.push_back(rank);
  }
  return members;
}

absl::Status HcomWorld::ChangeSplit(const char* group,
                                    const std::function<void(SplitStrategy&)>& change) {
  const std::lock_guard lock(mutex_);
  if (!IsWorld(group) && !groups_.contains(group)) return NoSuchGroup(group);
  change(splits_[OrWorld(group)]);
  return absl::OkStatus();
}

SplitStrategies HcomWorld::splits() {
  const std::lock_guard lock(mutex_);
  return splits_;
}

}  // namespace hcclx::graph
