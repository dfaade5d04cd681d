// Named groups and the rank queries.
#include <algorithm>

#include "base/text.h"
#include "hccl/hcom.h"
#include "hcomm/api/boundary.h"
#include "hcomm/graph/hcom_world.h"

namespace hcclx::api {
namespace {

using Members = graph::HcomWorld::Members;
using Answer = absl::StatusOr<uint32_t>;

Answer PlaceOf(uint32_t world_rank, const std::vector<uint32_t>& ranks, const char* group) {
  const auto found = std::ranges::find(ranks, world_rank);
  if (found != ranks.end()) return static_cast<uint32_t>(found - ranks.begin());
  return Error(HCCL_E_PARA, "rank ", world_rank, " is not in group ",
               Quoted(group == nullptr ? HCCL_WORLD_GROUP : group));
}

HcclResult Query(const char* function, const char* group, uint32_t* result,
                 const std::function<Answer(const Members&)>& ask) {
  return HcclCall(function, [&]() -> absl::Status {
    HCCLX_REQUIRE(result);
    HCCLX_ASSIGN_OR_RETURN(const Members members, graph::HcomWorld::Get().MembersOf(group));
    return Assign(*result, ask(members));
  });
}

}  // namespace

extern "C" {

HcclResult HcomCreateGroup(const char* group, uint32_t rankNum, uint32_t* rankIds) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(group);
    HCCLX_REQUIRE(rankIds);
    return graph::HcomWorld::Get().CreateGroup(group, {rankIds, rankIds + rankNum});
  });
}

HcclResult HcomDestroyGroup(const char* group) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(group);
    return graph::HcomWorld::Get().DestroyGroup(group);
  });
}

HcclResult HcomGetRankSize(const char* group, uint32_t* rankSize) {
  return Query(__func__, group, rankSize,
               [](const Members& members) -> Answer { return members.ranks.size(); });
}

HcclResult HcomGetRankId(const char* group, uint32_t* rankId) {
  return Query(__func__, group, rankId,
               [&](const Members& members) { return PlaceOf(members.self, members.ranks, group); });
}

HcclResult HcomGetLocalRankSize(const char* group, uint32_t* localRankSize) {
  return Query(__func__, group, localRankSize,
               [](const Members& members) -> Answer { return members.local_ranks.size(); });
}

HcclResult HcomGetLocalRankId(const char* group, uint32_t* localRankId) {
  return Query(__func__, group, localRankId, [&](const Members& members) {
    return PlaceOf(members.self, members.local_ranks, group);
  });
}

HcclResult HcomGetWorldRankFromGroupRank(const char* group, uint32_t groupRank,
                                         uint32_t* worldRank) {
  return Query(__func__, group, worldRank, [&](const Members& members) -> Answer {
    if (groupRank < members.ranks.size()) return members.ranks[groupRank];
    return Error(HCCL_E_PARA, "groupRank is ", groupRank, ", but the group's last rank is ",
                 members.ranks.size() - 1);
  });
}

HcclResult HcomGetGroupRankFromWorldRank(uint32_t worldRank, const char* group,
                                         uint32_t* groupRank) {
  return Query(__func__, group, groupRank,
               [&](const Members& members) { return PlaceOf(worldRank, members.ranks, group); });
}

HcclResult HcomGetCommHandleByGroup(const char* group, HcclComm* comm) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(comm);
    return Assign(*comm, graph::HcomWorld::Get().CommOf(group));
  });
}

}  // extern "C"
}  // namespace hcclx::api
