#include "hcomm/health/stall_timer.h"

namespace hcclx::health {
namespace {

constexpr Duration kReportStallAfter = std::chrono::milliseconds(200);
constexpr Duration kListQueueEvery = std::chrono::milliseconds(500);

std::vector<QueuedCall> CallsQueuedOn(const device::Stream& stream) {
  constexpr size_t kMostTasks = 4096;
  std::vector<QueuedCall> calls;
  stream.VisitWaiting(kMostTasks, [&](const device::Task& task) {
    const auto* own = dynamic_cast<const CommTask*>(&task);
    if (const auto call = own == nullptr ? std::nullopt : own->AsQueued()) calls.push_back(*call);
  });
  return calls;
}

}  // namespace

absl::Status StallTimer::Check(CommHealth& health, const Call& call, const WaitReason& reason,
                               const device::Stream* stream) {
  // A step that failed halfway must never be repeated.
  if (reason.kind == WaitReason::Kind::kDeviceFailed) {
    health.Fail(reason.device_error);
    return health.FailCall(call);
  }
  const Clock::time_point now = CoarseNow();
  if (polls_ == kFreePolls) since_ = checked_ = now;
  if (now == checked_) return absl::OkStatus();
  // The poll that was blocked began after the previous check. `now` proves nothing: the thread may
  // have lost its core since, and the reason be long gone.
  const Clock::time_point blocked_at = std::exchange(checked_, now);

  if (reason.kind != WaitReason::Kind::kQueued)
    health.CountWait(now - blocked_at, blocked_at == since_);
  if (stall_ == nullptr) {
    const bool broken = reason.link != nullptr && !reason.link->failure().ok();
    if (now - since_ < Backoff::Stretch(kReportStallAfter) && !reason.final() && !broken &&
        !health.needs_check()) {
      return absl::OkStatus();
    }
    stall_ = health.OpenStall(call, reason, since_);
  }
  if (stream != nullptr && now - stall_->listed_at > kListQueueEvery) {
    stall_->listed_at = now;
    health.SetQueuedBehind(*stall_, CallsQueuedOn(*stream));
  }
  return health.CheckStall(*stall_, reason, blocked_at);
}

}  // namespace hcclx::health
