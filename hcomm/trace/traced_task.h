// A call that records itself. It wraps the plain task, which therefore knows nothing of tracing.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "device/stream/stream.h"
#include "hcomm/trace/tracing.h"
#include "hcomm/types/call.h"
#include "hcomm/types/wait_reason.h"

namespace hcclx::trace {

// Divides a call's time between moving data, waiting, and not being run at all.
class CallTrace {
 public:
  // The CommHealth must outlive it.
  CallTrace(const health::CommHealth& health, int32_t device, const Call& call);
  ~CallTrace();
  CallTrace(const CallTrace&) = delete;
  CallTrace& operator=(const CallTrace&) = delete;

  void BeforePoll();
  void AfterPoll(device::Progress progress, const WaitReason& wait_reason,
                 const absl::Status& error);

 private:
  TraceRecord Interval(TraceRecord::Kind kind, int64_t begin, int64_t end, uint32_t peer) const;
  void RecordNotPolled(int64_t begin, int64_t end);
  void KeepWait(int64_t end);
  void EndWait(int64_t end);

  const health::Membership& membership_;
  const TraceTarget target_;
  TraceRecord call_;
  TraceRecord wait_;  // Under way if its `begin` is not zero.
  int64_t poll_began_ = 0;
  int64_t stored_at_ = 0;
  uint32_t waits_kept_ = 0;
};

// `Plain` is a Task with Keep, call and wait reason.
template <typename Plain>
class TracedTask final : public device::Task {
 public:
  template <typename... Args>
  TracedTask(health::CommHealth& health, int32_t device, Args&&... args)
      : plain_(std::make_unique<Plain>(health, std::forward<Args>(args)...)),
        trace_(health, device, plain_->call()) {}

  void OnQueued(auto&&... owners) { plain_->OnQueued(std::forward<decltype(owners)>(owners)...); }
  void Visit(const Visitor& visit) const override { visit(*plain_); }

  device::Progress Poll(absl::Status& error) override {
    trace_.BeforePoll();
    const device::Progress progress = plain_->Poll(error);
    // Once a call is done, its wait reason belongs to the next one.
    trace_.AfterPoll(progress,
                     progress == device::Progress::kBlocked ? plain_->wait_reason() : WaitReason(),
                     error);
    return progress;
  }

 private:
  const std::unique_ptr<Plain> plain_;
  CallTrace trace_;
};

}  // namespace hcclx::trace
