// Shrinking and growing communicators.
#include "hccl/hcclx.h"
#include "hccl/hcclx_grow.h"
#include "hcomm/api/comm_call.h"

namespace hcclx::api {
namespace {

absl::StatusOr<Duration> RecoveryTimeout(int32_t timeoutMs, const config::Settings& settings) {
  if (timeoutMs < -1) return Error(HCCL_E_PARA, "timeoutMs is ", timeoutMs, ", below -1");
  return timeoutMs == -1 ? settings.connect_timeout : std::chrono::milliseconds(timeoutMs);
}

}  // namespace

extern "C" {

HcclResult HcclxCommShrink(HcclComm comm, int32_t timeoutMs, HcclComm* out) {
  return OnComm(__func__, comm, [&](Communicator& old) {
    HCCLX_REQUIRE(out);
    HCCLX_ASSIGN_OR_RETURN(const Duration timeout, RecoveryTimeout(timeoutMs, old.config()));
    HCCLX_ASSIGN_OR_RETURN(auto shrunk, old.Shrink(timeout));
    *out = comm::Communicators::Add(std::move(shrunk));
    return absl::OkStatus();
  });
}

HcclResult HcclxCommGrow(HcclComm comm, uint32_t nRanks, const HcclRootInfo* rootInfo,
                         int32_t timeoutMs, HcclComm* out) {
  return OnComm(__func__, comm, [&](Communicator& old) {
    HCCLX_REQUIRE(rootInfo);
    HCCLX_REQUIRE(out);
    if (nRanks <= old.size()) {
      return Error(HCCL_E_PARA, "nRanks is ", nRanks, ", but comm has ", old.size(),
                   " ranks already; pass the number of old and new ranks together");
    }
    HCCLX_ASSIGN_OR_RETURN(const Duration timeout, RecoveryTimeout(timeoutMs, old.config()));
    return Assign(*out, comm::GrowComm(old, nRanks, *rootInfo, timeout));
  });
}

HcclResult HcclxCommJoin(uint32_t nRanks, const HcclRootInfo* rootInfo, uint32_t rank,
                         int32_t timeoutMs, const HcclCommConfig* config, HcclComm* comm) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(rootInfo);
    HCCLX_REQUIRE(comm);
    if (rank == 0) {
      return Error(HCCL_E_PARA, "rank is 0; new ranks are numbered after the old ones");
    }
    HCCLX_ASSIGN_OR_RETURN(const config::CommConfig own, config::ReadCommConfig(config));
    HCCLX_ASSIGN_OR_RETURN(const Duration timeout, RecoveryTimeout(timeoutMs, own));
    HCCLX_ASSIGN_OR_RETURN(const auto context, context::CurrentContext());
    return Assign(*comm, comm::JoinGrowingComm(nRanks, *rootInfo, rank, timeout, own, context));
  });
}

HcclResult HcclxCommTranslateRank(HcclComm comm, uint32_t rank, HcclComm other,
                                  int32_t* otherRank) {
  return OnComm(__func__, comm, [&](Communicator& from) {
    HCCLX_REQUIRE(otherRank);
    HCCLX_ASSIGN_OR_RETURN(const auto to, comm::FindComm(other));
    return Assign(*otherRank, from.TranslateRank(rank, *to));
  });
}

}  // extern "C"
}  // namespace hcclx::api
