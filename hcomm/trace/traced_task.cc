#include "hcomm/trace/traced_task.h"

#include <atomic>

namespace hcclx::trace {
namespace {

using Kind = TraceRecord::Kind;

constexpr int64_t kMicrosecond = 1000;
constexpr int64_t kMillisecond = 1000 * kMicrosecond;
// A call's first waits show who came late, so even short ones get a record. Later ones must be
// long, or a call of many tiles would flush the ring.
constexpr uint32_t kFirstWaits = 4;
constexpr int64_t kShortestFirstWait = 20 * kMicrosecond;
constexpr int64_t kShortestLaterWait = kMillisecond;
// No wait sleeps nearly this long, so the process was stopped or starved of a core.
constexpr int64_t kNotPolled = 25 * kMillisecond;
// How far the file may lag behind a call that has not ended.
constexpr int64_t kStoreEvery = kMillisecond;

std::atomic<uint32_t> calls{0};

}  // namespace

CallTrace::CallTrace(const health::CommHealth& health, int32_t device, const Call& call)
    : membership_(health.membership),
      target_(TraceTargetOf(health, device)),
      call_{.sequence = call.signature.sequence,
            .count = call.signature.count,
            .call = ++calls,
            .member = target_.member,
            .peer = call.is_p2p() ? membership_.job_ranks[call.peer] : kNoPeer,
            .root = call.signature.root,
            .operation = call.signature.operation,
            .type = call.signature.type,
            .reduction = call.signature.reduction,
            .algorithm = call.signature.algorithm,
            .receives = call.receives} {}

CallTrace::~CallTrace() {
  if (call_.serial == 0 || call_.kind != Kind::kRunning) return;
  call_.kind = Kind::kFailed;  // Dropped from its stream.
  call_.result = HCCL_E_RUNTIME;
  target_.file->Store(call_);
}

void CallTrace::BeforePoll() {
  if (!target_.file) return;
  poll_began_ = TraceNow();
  if (call_.serial == 0) {
    call_.begin = call_.end = stored_at_ = poll_began_;
    target_.file->Store(call_);
  }
  RecordNotPolled(call_.end, poll_began_);
}

void CallTrace::AfterPoll(device::Progress progress, const WaitReason& wait_reason,
                          const absl::Status& error) {
  if (!target_.file) return;
  call_.end = TraceNow();
  if (progress == device::Progress::kBlocked) {
    const uint32_t peer = wait_reason.kind == WaitReason::Kind::kQueued
                              ? kNoPeer
                              : membership_.job_ranks[wait_reason.peer];
    if (peer != wait_.peer) EndWait(poll_began_);
    if (wait_.begin == 0) wait_ = Interval(Kind::kWait, poll_began_, poll_began_, peer);
    // A poll that finds nothing to do takes next to no time, unless the process stopped in it.
    RecordNotPolled(poll_began_, call_.end);
  } else {
    EndWait(poll_began_);
    call_.moving += call_.end - poll_began_;
  }
  if (progress == device::Progress::kDone) {
    call_.kind = error.ok() ? Kind::kDone : Kind::kFailed;
    call_.result = HcclCodeOf(error);
  } else if (call_.end - stored_at_ < kStoreEvery) {
    return;
  }
  stored_at_ = call_.end;
  KeepWait(call_.end);
  target_.file->Store(call_);
}

TraceRecord CallTrace::Interval(Kind kind, int64_t begin, int64_t end, uint32_t peer) const {
  return {.begin = begin,
          .end = end,
          .call = call_.call,
          .member = call_.member,
          .peer = peer,
          .kind = kind};
}

void CallTrace::RecordNotPolled(int64_t begin, int64_t end) {
  if (end - begin < kNotPolled) return;
  EndWait(begin);
  TraceRecord away = Interval(Kind::kNotPolled, begin, end, kNoPeer);
  target_.file->Store(away);
}

void CallTrace::KeepWait(int64_t end) {
  if (wait_.begin == 0) return;
  wait_.end = end;
  if (wait_.serial == 0) {
    const int64_t shortest = waits_kept_ < kFirstWaits ? kShortestFirstWait : kShortestLaterWait;
    if (end - wait_.begin < shortest) return;
    ++waits_kept_;
  }
  target_.file->Store(wait_);
}

void CallTrace::EndWait(int64_t end) {
  KeepWait(end);
  wait_.begin = 0;
}

}  // namespace hcclx::trace
