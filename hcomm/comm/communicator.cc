#include "hcomm/comm/communicator.h"

#include <set>

#include "base/hash.h"
#include "base/text.h"
#include "hcomm/trace/tracing.h"

namespace hcclx::comm {
namespace {

// A running call notices a failure at its next poll. Only one behind a stalled task takes longer,
// and that has touched no buffer.
constexpr Duration kNoticeWithin = std::chrono::milliseconds(500);
// Ranks destroy a communicator at about the same time, and only then close each other's slots.
constexpr Duration kPeersCloseWithin = std::chrono::milliseconds(200);

// Waits until no call holds the resources. Gives up when nothing has moved for `timeout`, or
// sooner if the communicator has failed.
void AwaitCalls(const std::shared_ptr<CommResources>& resources, Duration timeout) {
  uint64_t seen = resources->Activity();
  Clock::time_point moved_at = Clock::now();
  for (Backoff backoff; resources.use_count() > 1; backoff.Pause()) {
    for (const auto& [handle, stream] : HandleTable<context::DeviceStream>::All()) {
      if (stream->polled()) stream->PollOnce();
    }
    if (const uint64_t now = resources->Activity(); now != std::exchange(seen, now)) {
      moved_at = Clock::now();
      backoff.Reset();
    }
    if (resources->Revoking()) moved_at = Clock::now();
    if (Clock::now() - moved_at > (resources->health().error().ok() ? timeout : kNoticeWithin))
      return;
  }
}

absl::StatusOr<std::shared_ptr<CommResources>> OpenResources(
    const std::shared_ptr<ControlService>& service, Membership membership, const Settings& settings,
    const Context& context) {
  HCCLX_ASSIGN_OR_RETURN(
      std::shared_ptr<CommResources> resources,
      CommResources::Create(service, std::move(membership), settings, context.backend));
  HCCLX_RETURN_IF_ERROR(trace::RegisterComm(resources->health(), context.device));
  return resources;
}

void Retire(const std::shared_ptr<CommResources>& resources) {
  CommHealth& health = resources->health();
  if (resources.use_count() > 1) {
    health.Fail(Error(
        HCCL_E_TIMEOUT,
        "the communicator was destroyed or resumed, and its queued calls did not finish in time"));
  }
  resources->control().service->Close(health);
  AwaitCalls(resources, kNoticeWithin);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Communicator>> Communicator::Create(
    const std::shared_ptr<ControlService>& service, Membership membership, CommConfig config,
    std::shared_ptr<Context> context) {
  HCCLX_ASSIGN_OR_RETURN(std::shared_ptr<CommResources> resources,
                         OpenResources(service, std::move(membership), config, *context));
  return std::make_shared<Communicator>(std::move(resources), std::move(config),
                                        std::move(context));
}

Communicator::Communicator(std::shared_ptr<CommResources> resources, CommConfig config,
                           std::shared_ptr<Context> context)
    : rank_(resources->health().membership.rank),
      size_(resources->health().membership.job_ranks.size()),
      origin_rank_(rank_),
      name_(resources->health().membership.name),
      config_(std::move(config)),
      context_(std::move(context)),
      caller_runs_below_(context_->backend.traits.caller_runs_below),
      exec_timeout_(config_.exec_timeout),
      resources_(std::move(resources)) {}

absl::Status Communicator::Destroyed() const {
  return Error(HCCL_E_PARA, "communicator ", Quoted(name_), " has been destroyed");
}

[[gnu::cold, gnu::noinline]] absl::Status Communicator::RejectionStatus() const {
  if (closing_) return Destroyed();
  if (!suspended_) return resources_->health().error();
  return Error(HCCL_E_SUSPENDING, "communicator ", Quoted(name_),
               " is suspended; call HcclCommResume first");
}

absl::StatusOr<int32_t> Communicator::Probe(uint32_t tag) {
  const std::lock_guard lock(lock_);
  if (!ready()) return RejectionStatus();
  // Starting after the last find keeps one busy sender from starving the rest.
  for (uint32_t tried = 0; tried < size_; ++tried) {
    const uint32_t peer = next_probed_++ % size_;
    if (peer != rank_ && resources_->P2pQueueOf(peer).Probe(tag)) return peer;
  }
  HCCLX_RETURN_IF_ERROR(resources_->health().error());
  return -1;
}

const char* Communicator::last_algorithm() const {
  const std::lock_guard lock(lock_);
  return last_algorithm_;
}

absl::StatusOr<CommControl> Communicator::Control() {
  const std::lock_guard lock(lock_);
  if (!resources_) return Destroyed();
  return resources_->control();
}

absl::Status Communicator::GetAsyncError(absl::Status& diagnosis) {
  HCCLX_ASSIGN_OR_RETURN(const CommControl control, Control());
  diagnosis = control.health->error();
  return absl::OkStatus();
}

absl::Status Communicator::Abort() {
  HCCLX_ASSIGN_OR_RETURN(const CommControl control, Control());
  control.health->Fail(Error(HCCL_E_RUNTIME, "the communicator was aborted"));
  return absl::OkStatus();
}

absl::Status Communicator::HostBarrier(int32_t timeout_ms) {
  HCCLX_ASSIGN_OR_RETURN(const CommControl control, Control());
  const std::lock_guard lock(barrier_mutex_);
  const Duration timeout =
      timeout_ms < 0 ? exec_timeout_.load() : std::chrono::milliseconds(timeout_ms);
  return control.service->HostBarrier(control.health, timeout);
}

absl::StatusOr<uint64_t> Communicator::PayloadSentOver(absl::string_view transport) {
  const std::lock_guard lock(lock_);
  if (!resources_) return Destroyed();
  return resources_->PayloadSentOver(transport);
}

absl::StatusOr<std::vector<uint32_t>> Communicator::Servers() {
  const std::lock_guard lock(lock_);
  if (!resources_) return Destroyed();
  const schedule::Topology& topology = resources_->topology();
  std::vector<uint32_t> servers(size_);
  for (uint32_t rank = 0; rank < size_; ++rank) servers[rank] = topology.server_of(rank);
  return servers;
}

absl::StatusOr<std::shared_ptr<Communicator>> Communicator::Split(std::span<const uint32_t> ranks,
                                                                  uint64_t id, CommConfig config) {
  if (is_split_) {
    return Error(HCCL_E_PARA, Quoted(name_), " is itself a sub-communicator; split its parent");
  }
  HCCLX_ASSIGN_OR_RETURN(const CommControl parent, Control());
  Membership membership = {.name = config.name};
  std::set<uint32_t> seen;
  for (const uint32_t rank : ranks) {
    if (rank >= size_ || !seen.insert(rank).second) {
      return Error(HCCL_E_PARA, "rankIds has rank ", rank, rank < size_ ? " twice" : "",
                   "; it must list different ranks below ", size_);
    }
    if (rank == rank_) membership.rank = membership.job_ranks.size();
    membership.job_ranks.push_back(parent.health->membership.job_ranks[rank]);
  }
  // Counting keeps the links of a sub-communicator apart from those of its earlier namesakes.
  const uint64_t key = StableHash({reinterpret_cast<const char*>(ranks.data()), ranks.size_bytes()},
                                  StableHashOfNumber(id, parent.health->membership.id));
  {
    const std::lock_guard lock(lock_);
    membership.id = StableHashOfNumber(splits_[key]++, key);
  }
  HCCLX_ASSIGN_OR_RETURN(
      auto child, Create(parent.service, std::move(membership), std::move(config), context_));
  child->is_split_ = true;
  child->origin_rank_ = origin_rank_;
  return child;
}

absl::Status Communicator::SetExecTimeout(Duration timeout) {
  HCCLX_ASSIGN_OR_RETURN(const CommControl control, Control());
  exec_timeout_ = control.health->exec_timeout = timeout;
  return absl::OkStatus();
}

// A rank cannot know yet whether another has failed, so all start afresh in any case.
absl::Status Communicator::Resume() {
  HCCLX_ASSIGN_OR_RETURN(const CommControl old, Control());
  Membership membership = old.health->membership;
  membership.id = StableHashOfNumber(0, membership.id);
  HCCLX_ASSIGN_OR_RETURN(std::shared_ptr<CommResources> resources,
                         OpenResources(old.service, std::move(membership), config_, *context_));
  resources->health().exec_timeout = exec_timeout_.load();
  if (const std::lock_guard lock(lock_); !closing_) resources_.swap(resources);
  AwaitCalls(resources, health::kDrainTimeout);
  Retire(resources);
  suspended_ = false;
  return absl::OkStatus();
}

absl::Status Communicator::Close() {
  std::unique_lock lock(lock_);
  closing_ = true;
  lock.unlock();
  CommHealth& health = resources_->health();
  const bool failure_is_known = health.failed_here();
  health.closing = true;
  AwaitCalls(resources_, health::kDrainTimeout);
  resources_->DropUnmatchedReceives();
  // A running call times out by itself first, with a better diagnosis.
  const Duration timeout = exec_timeout_;
  AwaitCalls(resources_, timeout == kForever ? kForever : timeout + health::kDrainTimeout);

  lock.lock();
  std::shared_ptr<CommResources> resources = std::move(resources_);
  lock.unlock();
  Retire(resources);
  absl::Status status;
  if (!failure_is_known)
    status = health.failed_here()
                 ? health.error()
                 : resources->control().service->CompareLastCalls(resources->control().health);
  resources.reset();
  context_->backend.ReleaseFreed(kPeersCloseWithin);
  return status;
}

}  // namespace hcclx::comm
