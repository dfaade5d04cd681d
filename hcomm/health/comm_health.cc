#include "hcomm/health/comm_health.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "hcomm/health/process_registry.h"

namespace hcclx::health {

CommHealth::CommHealth(Service service, Membership members, Duration timeout)
    : membership(std::move(members)),
      exec_timeout(timeout),
      needs_check_(service.fault_injector.armed()),
      service_(std::move(service)),
      state_{{service_.peer_table, membership.job_ranks}, membership.id} {}

bool CommHealth::MayFinish(const Call& call) const {
  if (closed_) return false;
  return !state_.failure || (!failed_here_ && !call.is_p2p() &&
                             call.signature.sequence < state_.failure->from_sequence());
}

absl::StatusOr<bool> CommHealth::MayRun(const Call& call) {
  std::unique_lock lock(mutex_);
  const bool may_finish = MayFinish(call);
  lock.unlock();
  if (!may_finish) return FailCall(call);
  const std::optional<Duration> held = service_.fault_injector.Hold(membership.id, call);
  if (!held) return true;
  if (error().ok() && *held - kLastToTimeOut < exec_timeout.load()) return false;
  Fail(Error(HCCL_E_TIMEOUT, "HCCLX_FAULT held a call back for ", InSeconds(*held)));
  return FailCall(call);
}

absl::Status CommHealth::error() const {
  if (!needs_check()) return absl::OkStatus();
  const std::lock_guard lock(mutex_);
  const auto error = [&](int code, absl::string_view cause) {
    return Error(static_cast<HcclResult>(code),
                 state_.failed_call ? absl::StrCat(Describe(*state_.failed_call), " on ") : "",
                 "communicator ", Quoted(membership.name), " failed: ", cause);
  };
  if (!state_.own_cause.ok())
    return error(HcclCodeOf(state_.own_cause), state_.own_cause.message());
  if (state_.failure) return error(state_.failure->code(), state_.failure->text());
  if (const ExitRecord* failed_peer = state_.FirstFailedPeer())
    return error(HCCL_E_REMOTE, state_.Explain(*failed_peer));
  if (closed_) return error(HCCL_E_UNAVAIL, "it was destroyed");
  return absl::OkStatus();
}

void CommHealth::Fail(absl::Status cause) {
  // A forked child has no service thread, and gets here when it drops an inherited call.
  if (generation_ != ForkGeneration()) return;
  const std::lock_guard lock(mutex_);
  if (!state_.failure) {
    if (const ExitRecord* failed_peer = state_.FirstFailedPeer()) {
      SetFailure(NewFailure(HCCL_E_REMOTE, state_.Explain(*failed_peer)));
    } else {
      SetFailure(NewFailure(HCCL_E_REMOTE, absl::StrCat(namer().Name(membership.rank),
                                                        " gave up: ", cause.message())));
      state_.own_cause = std::move(cause);
    }
    service_.announce(*state_.failure);
  }
  failed_here_ = true;
}

absl::Status CommHealth::FailCall(const Call& call) {
  std::unique_lock lock(mutex_);
  failed_here_ = true;
  const bool is_news = !state_.failed_call && !closed_;
  if (!state_.failed_call) state_.failed_call = call;
  lock.unlock();
  absl::Status failure = error();
  if (is_news) {
    ProcessWide<ProcessRegistry>().SetLastError(device(), std::string(failure.message()));
    Log(LogLevel::kError, failure.message());
  }
  return failure;
}

void CommHealth::SetFailure(const wire::CommFailure& failure) {
  if (state_.failure) return;
  state_.failure = failure;
  state_.failed_at = CoarseNow();
  needs_check_ = true;
}

wire::CommFailure CommHealth::NewFailure(HcclResult code, absl::string_view text) const {
  wire::CommFailure failure;
  failure.set_communicator(membership.id);
  failure.set_code(code);
  failure.set_text(std::string(text));
  using enum TrafficClass;
  failure.set_from_sequence(1 +
                            std::max(history.completed(kCollective), history.completed(kBarrier)));
  return failure;
}

void CommHealth::Accept(const wire::CommFailure& failure) {
  const std::lock_guard lock(mutex_);
  SetFailure(failure);
}

void CommHealth::Accept(const wire::PeerExit& peer_exit) {
  const auto member = std::ranges::find(membership.job_ranks, peer_exit.job_rank());
  if (member == membership.job_ranks.end()) return;
  const auto rank = static_cast<uint32_t>(member - membership.job_ranks.begin());
  const std::lock_guard lock(mutex_);
  state_.RecordExit(rank, peer_exit, CoarseNow());
  if (state_.FirstFailedPeer() != nullptr) needs_check_ = true;
  if (rank == membership.rank) {
    SetFailure(NewFailure(HCCL_E_REMOTE, absl::StrCat("the other ranks gave this one up: ",
                                                      state_.Explain(*state_.ExitOf(rank)))));
  }
}

void CommHealth::Accept(uint32_t rank, const wire::Reply& reply) {
  const wire::Report* report = FindReport(reply.reports(), membership.id);
  if (report == nullptr) return;
  const std::lock_guard lock(mutex_);
  if (report->has_failure()) SetFailure(report->failure());
  if (!report->closed()) return;
  wire::PeerExit peer_exit;
  peer_exit.set_kind(wire::PeerExit::LEFT);
  peer_exit.set_last_error(reply.last_error());
  *peer_exit.add_reports() = *report;
  state_.RecordExit(rank, peer_exit, CoarseNow());
}

std::optional<wire::CommFailure> CommHealth::FailureOfExitedPeer() const {
  const std::lock_guard lock(mutex_);
  if (state_.exits.empty()) return std::nullopt;
  const ExitRecord* failed_peer = state_.FirstFailedPeer();
  return NewFailure(HCCL_E_REMOTE,
                    state_.Explain(failed_peer == nullptr ? state_.exits.front() : *failed_peer));
}

void CommHealth::Close(bool cut_short) {
  const std::lock_guard lock(mutex_);
  links_ = {};
  needs_check_ = closed_ = true;
  cut_short_ = cut_short;
}

bool CommHealth::closed() const {
  const std::lock_guard lock(mutex_);
  return closed_;
}

void CommHealth::AddLink(TrafficClass traffic_class, uint32_t peer, const char* transport,
                         const transport::Link& link) {
  const std::lock_guard lock(mutex_);
  if (!closed_) links_.push_back({traffic_class, peer, transport, &link});
}

void CommHealth::SetDrain(std::function<bool(uint32_t)> drain) {
  const std::lock_guard lock(drain_mutex_);
  drain_ = std::move(drain);
}

bool CommHealth::Drain(uint32_t peer) {
  const std::lock_guard lock(drain_mutex_);
  return drain_ && peer < membership.job_ranks.size() && error().ok() && drain_(peer);
}

}  // namespace hcclx::health
