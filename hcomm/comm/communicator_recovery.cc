// Replacing a communicator by a smaller or a larger one.
//
// Growing has three steps:
//   1. Old and new ranks meet at a rendezvous, and start a new job.
//   2. The old ranks decide, by the protocol of a shrink, whether they all go on in it. So a rank
//      that has seen a failure, and shrinks instead, takes part in the same decision.
//   3. If they do, everyone passes a host barrier of the new job. Otherwise they leave it.
// A new rank goes on only after that barrier, so it never does without the old ones.
#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "hcomm/comm/communicator.h"

namespace hcclx::comm {
namespace {

// Beyond the caller's timeout, for the old ranks to decide.
constexpr Duration kDecideWithin = std::chrono::seconds(10);

}  // namespace

absl::Status Communicator::CheckNotReplaced() const {
  if (replaced_ == nullptr) return absl::OkStatus();
  return Error(HCCL_E_PARA, "communicator ", Quoted(name_), " has been ", replaced_,
               " already; use the one that replaced it");
}

absl::StatusOr<std::shared_ptr<Communicator>> Communicator::ReplaceBy(const CommControl& old,
                                                                      Membership survivors) {
  HCCLX_ASSIGN_OR_RETURN(auto shrunk, Create(old.service, std::move(survivors), config_, context_));
  replaced_ = "shrunk";
  shrunk->origin_rank_ = origin_rank_;
  HCCLX_RETURN_IF_ERROR(shrunk->SetExecTimeout(exec_timeout_));
  return shrunk;
}

absl::StatusOr<std::shared_ptr<Communicator>> Communicator::Shrink(Duration timeout) {
  HCCLX_ASSIGN_OR_RETURN(const CommControl old, Control());
  const std::lock_guard lock(replace_mutex_);
  HCCLX_RETURN_IF_ERROR(CheckNotReplaced());
  old.health->Fail(Error(HCCL_E_REMOTE, "HcclxCommShrink was called"));
  HCCLX_ASSIGN_OR_RETURN(std::optional<Membership> survivors,
                         old.service->Shrink(old.health, timeout, /*grown_job=*/0));
  return ReplaceBy(old, *std::move(survivors));
}

absl::StatusOr<std::shared_ptr<Communicator>> Communicator::Grow(const MeetNewRanks& meet,
                                                                 Duration timeout) {
  HCCLX_ASSIGN_OR_RETURN(const CommControl old, Control());
  const std::lock_guard lock(replace_mutex_);
  HCCLX_RETURN_IF_ERROR(CheckNotReplaced());
  absl::StatusOr<std::shared_ptr<Communicator>> met = meet([&] { return old.health->error(); });
  CommControl grown;
  if (met.ok()) {
    HCCLX_ASSIGN_OR_RETURN(grown, (*met)->Control());
  } else {
    old.health->Fail(met.status());  // Ends the others' wait at the rendezvous.
  }

  control::Shrinker::Result decision =
      old.service->Shrink(old.health, timeout, met.ok() ? grown.health->membership.id : 0);
  if (!decision.ok() || decision->has_value()) {
    // What went wrong with the old communicator, if anything, is the cause.
    absl::Status cause = met.status();
    cause.Update(old.health->error());
    cause.Update(decision.status());
    cause.Update(Error(HCCL_E_REMOTE, "one of the old ranks did not take part"));
    old.health->Fail(cause);
    if (met.ok()) grown.health->Fail(cause);
    HCCLX_RETURN_IF_ERROR(decision.status());
    Log(LogLevel::kAlways, "warning: communicator ", Quoted(name_),
        " goes on without new ranks: ", cause.message());
    return ReplaceBy(old, **std::move(decision));
  }

  replaced_ = "grown";
  old.health->Fail(Error(HCCL_E_REMOTE, "HcclxCommGrow was called"));
  // An old rank that has not heard the decision must still find it here, or it would make another.
  if (!(*met)->ConfirmGrowth(timeout).ok()) grown.service->Retain(old.service);
  HCCLX_RETURN_IF_ERROR((*met)->SetExecTimeout(exec_timeout_));
  return met;
}

absl::Status Communicator::ConfirmGrowth(Duration timeout) {
  HCCLX_ASSIGN_OR_RETURN(const CommControl control, Control());
  absl::Status status = control.service->HostBarrier(control.health, timeout + kDecideWithin);
  if (!status.ok()) control.health->Fail(status);
  return status;
}

absl::StatusOr<int32_t> Communicator::TranslateRank(uint32_t rank, Communicator& other) {
  HCCLX_ASSIGN_OR_RETURN(const CommControl from, Control());
  HCCLX_ASSIGN_OR_RETURN(const CommControl to, other.Control());
  if (rank >= size_) {
    return Error(HCCL_E_PARA, "rank ", rank, " is not below the number of ranks, ", size_);
  }
  if (from.service != to.service) {
    return Error(HCCL_E_PARA, Quoted(name_), " and ", Quoted(other.name_), " belong to different ",
                 "jobs; pass a communicator and one that was shrunk or split from it");
  }
  const std::vector<uint32_t>& ranks = to.health->membership.job_ranks;
  const auto found = std::ranges::find(ranks, from.health->membership.job_ranks[rank]);
  return found == ranks.end() ? -1 : static_cast<int32_t>(found - ranks.begin());
}

}  // namespace hcclx::comm
