// Notices that a running call has been blocked for a while, and reports it to its CommHealth.
#pragma once

#include "device/stream/stream.h"
#include "hcomm/health/comm_health.h"

namespace hcclx::health {

// The stream task of a call.
class CommTask : public device::Task {
 public:
  // Nothing if an earlier message of this rank could take its place.
  virtual std::optional<QueuedCall> AsQueued() const = 0;
};

// Used by one thread at a time.
class StallTimer {
 public:
  // Call after progress, and when the call ends, however it does.
  void Advanced() {
    polls_ = 0;
    if (stall_ != nullptr) [[unlikely]] {
      stall_->health->CloseStall(*stall_);
      stall_ = nullptr;
    }
  }

  // Call after each poll that made no progress; nearly free while the wait is short. An error is
  // the diagnosis, with which the call must end. Even for a final reason it takes some calls to
  // find.
  absl::Status Blocked(CommHealth& health, const Call& call, const WaitReason& reason,
                       const device::Stream* stream) {
    if (++polls_ < kFreePolls && reason.kind != WaitReason::Kind::kDeviceFailed)
      return absl::OkStatus();
    return Check(health, call, reason, stream);
  }

 private:
  static constexpr uint64_t kFreePolls = 8;

  absl::Status Check(CommHealth& health, const Call& call, const WaitReason& reason,
                     const device::Stream* stream);

  uint64_t polls_ = 0;
  Stall* stall_ = nullptr;
  Clock::time_point since_;
  Clock::time_point checked_;
};

}  // namespace hcclx::health
