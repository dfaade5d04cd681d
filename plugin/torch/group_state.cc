#include "plugin/torch/group_state.h"

#include <algorithm>
#include <future>
#include <limits>
#include <thread>
#include <utility>

#include "plugin/torch/thread_pool.h"

namespace hcclx::pytorch {
namespace {

constexpr std::chrono::seconds kGrace{2};
constexpr size_t kQueuesKept = 8;
constexpr Milliseconds kReceiveCheckInterval{5};

int32_t ToInt32Ms(Milliseconds timeout) {
  return std::min<int64_t>(timeout.count(), std::numeric_limits<int32_t>::max());
}

std::future<void> RunInPool(std::function<void()> call) {
  const auto task = std::make_shared<std::packaged_task<void()>>(std::move(call));
  std::future<void> result = task->get_future();
  ThreadPool::Get().Run([task] { (*task)(); });
  return result;
}

struct Registry {
  std::mutex mutex;
  std::vector<std::weak_ptr<GroupState>> groups;
};

}  // namespace

std::shared_ptr<GroupState> GroupState::Create(HcclComm comm, Milliseconds timeout) {
  std::shared_ptr<GroupState> group;
  try {
    group = std::make_shared<GroupState>(comm, timeout);
  } catch (const std::exception&) {
    api.HcclCommDestroy(comm);
    throw;
  }
  auto& registry = ProcessWide<Registry>();
  const std::lock_guard lock(registry.mutex);
  std::erase_if(registry.groups, [](const auto& weak) { return weak.expired(); });
  registry.groups.push_back(group);
  return group;
}

void GroupState::CloseAll(bool failing, InterruptCheck check_interrupt) {
  auto& registry = ProcessWide<Registry>();
  std::unique_lock lock(registry.mutex);
  const std::vector<std::weak_ptr<GroupState>> groups = registry.groups;
  lock.unlock();
  std::exception_ptr interrupt;
  for (const std::weak_ptr<GroupState>& weak : groups) {
    const std::shared_ptr<GroupState> group = weak.lock();
    try {
      if (group) group->CloseOrWarn(failing || interrupt, check_interrupt);
    } catch (const std::exception&) {
      interrupt = std::current_exception();
    }
  }
  ThreadPool::Get().WaitForAll(check_interrupt);
  if (interrupt) std::rethrow_exception(interrupt);
}

GroupState::GroupState(HcclComm comm, Milliseconds timeout)
    : comm_(comm), collectives_(std::make_shared<OpQueue>(comm, OpQueue::Kind::kCollectives)) {
  Check(api.HcclGetRankId(comm_, &rank_));
  Check(api.HcclGetRankSize(comm_, &size_));
  SetTimeout(timeout);
}

void GroupState::SetTimeout(Milliseconds timeout) {
  RequireOpen();
  Check(ApplyTimeout(timeout));
  timeout_ = timeout;
}

// The runtime has one limit for each communicator, and the queue runs one collective at a time.
void GroupState::SetOperationTimeout(Operation& operation, Milliseconds timeout) {
  operation.steps.insert(operation.steps.begin(), [this, timeout](HcclComm, aclrtStream) {
    Check(ApplyTimeout(timeout));
    return StepResult::kFinished;
  });
  operation.epilogue = [this] { ApplyTimeout(timeout_); };
}

HcclResult GroupState::ApplyTimeout(Milliseconds timeout) {
  return api.HcclxCommSetExecTimeout(comm_, DeadlineAfter(timeout) == kNever ? 0 : timeout.count());
}

std::shared_ptr<OpQueue> GroupState::Push(std::shared_ptr<Operation> operation) {
  const std::optional<MessageKey> key = operation->key;
  const std::lock_guard lock(mutex_);
  RequireOpen();
  std::shared_ptr<OpQueue> queue = key ? QueueFor(*key) : collectives_;
  if (!key) ++collectives_issued_;
  queue->Push(std::move(operation));
  return queue;
}

std::shared_ptr<OpQueue> GroupState::QueueFor(MessageKey key) {
  if (const auto found = messages_.find(key); found != messages_.end()) return found->second;
  // Only when the map has doubled, so that many keys in flight do not cost a search each.
  if (spare_queues_.empty() && messages_.size() >= collect_spares_at_) {
    std::erase_if(messages_, [&](const auto& entry) {
      const bool idle = entry.second->idle();
      if (idle) spare_queues_.push_back(entry.second);
      return idle;
    });
    collect_spares_at_ = 2 * messages_.size() + kQueuesKept;
  }
  if (spare_queues_.empty()) {
    spare_queues_.push_back(std::make_shared<OpQueue>(comm_, OpQueue::Kind::kMessages));
  }
  std::shared_ptr<OpQueue> queue = messages_[key] = spare_queues_.back();
  spare_queues_.pop_back();
  return queue;
}

void GroupState::HostBarrier(Milliseconds timeout, InterruptCheck check_interrupt) {
  CallInterruptibly(
      [comm = comm_, timeout] { Check(api.HcclxHostBarrier(comm, ToInt32Ms(timeout))); },
      check_interrupt);
}

std::shared_ptr<GroupState> GroupState::Replace(const std::optional<Growth>& growth,
                                                Milliseconds timeout,
                                                InterruptCheck check_interrupt) {
  const auto next = std::make_shared<std::shared_ptr<GroupState>>();
  CallInterruptibly(
      [self = shared_from_this(), growth, limit = ToInt32Ms(timeout), next] {
        BindThread();
        const ScopedSuspendChecks suspended;  // Ranks with CPU tensors may share a device.
        HcclComm comm = nullptr;
        Check(growth ? api.HcclxCommGrow(self->comm_, growth->size, &growth->root, limit, &comm)
                     : api.HcclxCommShrink(self->comm_, limit, &comm));
        *next = Create(comm, self->timeout());
      },
      check_interrupt);
  return *next;
}

std::shared_ptr<GroupState> GroupState::Join(const Growth& growth, int rank, Milliseconds timeout,
                                             Milliseconds group_timeout) {
  BindThread();
  const ScopedSuspendChecks suspended;
  HcclComm comm = nullptr;
  Check(api.HcclxCommJoin(growth.size, &growth.root, rank, ToInt32Ms(timeout), nullptr, &comm));
  return Create(comm, group_timeout);
}

std::vector<int64_t> GroupState::RanksMissingIn(const GroupState& survivors) const {
  std::vector<int64_t> missing;
  for (uint32_t rank = 0; rank < size_; ++rank) {
    int32_t there = -1;
    Check(api.HcclxCommTranslateRank(comm_, rank, survivors.comm_, &there));
    if (there < 0) missing.push_back(rank);
  }
  return missing;
}

// The call runs in the pool, where it goes on if the wait is interrupted.
void GroupState::CallInterruptibly(std::function<void()> call, InterruptCheck check_interrupt) {
  RequireOpen();
  ++blocking_calls_;
  std::future<void> result = RunInPool(std::move(call));
  while (result.wait_for(kCheckInterval) != std::future_status::ready) check_interrupt();
  --blocking_calls_;  // An interrupted call stays counted, so that Close aborts it.
  result.get();
}

HcclResult GroupState::AsyncError() {
  HcclResult error = HCCL_SUCCESS;
  if (!closed_) Check(api.HcclGetCommAsyncError(comm_, &error));
  return error;
}

void GroupState::Abort() {
  if (inherited()) return;
  const std::lock_guard lock(mutex_);
  if (!destroyed_ && !std::exchange(aborted_, true)) api.HcclxCommAbort(comm_);
}

std::exception_ptr GroupState::Close(bool failing, InterruptCheck check_interrupt) {
  if (inherited() || closing_.exchange(true)) return nullptr;
  size_t failures = 0;
  for (const std::shared_ptr<OpQueue>& queue : SelectQueues(Which::kAll)) {
    failures += queue->TakeFailures().count;
    failing = failing || queue->interrupted();
  }
  // Later than the operations' own timeouts, whose errors name the rank that is late.
  Clock::time_point deadline = failing ? Clock::now() : DeadlineAfter(timeout_);
  if (deadline != kNever) deadline += kGrace;

  std::exception_ptr interrupt;
  bool finished = false;
  try {
    if (FinishCollectivesAndSends(deadline, check_interrupt)) {
      SubmitReceives(deadline, check_interrupt);
      finished = true;
    }
  } catch (const std::exception&) {
    interrupt = std::current_exception();
  }
  StopAccepting();
  if (!finished || blocking_calls_ > 0) Abort();
  for (const auto& queue : SelectQueues(Which::kReceives)) queue->DropUnsubmitted();
  for (const auto& queue : SelectQueues(Which::kCollectivesAndSends))
    queue->Flush(kNever, IgnoreInterrupts);

  const std::exception_ptr error = Destroy(deadline, check_interrupt, interrupt);
  failures += WarnOfFailures(Which::kCollectivesAndSends, "collectives or sends");
  failures += WarnOfFailures(Which::kReceives, "receives");
  if (interrupt) std::rethrow_exception(interrupt);
  const std::lock_guard lock(mutex_);
  return failures == 0 && !aborted_ && !failing ? error : nullptr;
}

// The runtime knows which receives a message has matched. It waits for those, and drops the rest.
// Returns the runtime's error. An interrupt aborts the group, and is left in `interrupt`.
std::exception_ptr GroupState::Destroy(Clock::time_point deadline, InterruptCheck check_interrupt,
                                       std::exception_ptr& interrupt) {
  std::future<void> destroyed = RunInPool([this] {
    const HcclResult result = api.HcclCommDestroy(comm_);
    const std::lock_guard lock(mutex_);
    destroyed_ = true;
    Check(result);
  });
  while (destroyed.wait_for(kCheckInterval) != std::future_status::ready) {
    try {
      if (!interrupt) check_interrupt();
    } catch (const std::exception&) {
      interrupt = std::current_exception();
    }
    if (interrupt || Clock::now() >= deadline) Abort();
  }
  for (const std::shared_ptr<OpQueue>& queue : SelectQueues(Which::kAll)) {
    queue->Flush(kNever, IgnoreInterrupts);
    queue->Close();
  }
  try {
    destroyed.get();
  } catch (const std::exception&) {
    return std::current_exception();
  }
  return nullptr;
}

void GroupState::CloseOrWarn(bool failing, InterruptCheck check_interrupt) {
  if (const std::exception_ptr error = Close(failing, check_interrupt)) {
    Warn("a process group ended with an error", error);
  }
}

GroupState::Queues GroupState::SelectQueues(Which which) {
  const std::lock_guard lock(mutex_);
  Queues queues;
  if (which == Which::kAll) queues = spare_queues_;
  if (which != Which::kReceives) queues.push_back(collectives_);
  for (const auto& [key, queue] : messages_) {
    if (which == Which::kAll || key.sends != (which == Which::kReceives)) queues.push_back(queue);
  }
  return queues;
}

void GroupState::StopAccepting() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
}

// False if the deadline came first. The callback of one operation may start another.
bool GroupState::FinishCollectivesAndSends(Clock::time_point deadline,
                                           InterruptCheck check_interrupt) {
  const auto flush = [&] {
    return std::ranges::all_of(SelectQueues(Which::kCollectivesAndSends), [&](const auto& queue) {
      return queue->Flush(deadline, check_interrupt);
    });
  };
  do {
    if (!flush()) return false;
    ThreadPool::Get().WaitForCallbacks(std::min(deadline, Clock::now() + kGrace), check_interrupt);
  } while (Clock::now() < deadline &&
           !std::ranges::all_of(SelectQueues(Which::kCollectivesAndSends), &OpQueue::idle));
  StopAccepting();
  return flush();
}

// The runtime has not heard of a receive that waits behind another, or for a message from any rank.
void GroupState::SubmitReceives(Clock::time_point deadline, InterruptCheck check_interrupt) {
  const Queues queues = SelectQueues(Which::kReceives);
  for (const std::shared_ptr<OpQueue>& queue : queues) queue->RunInBackground();
  uint64_t seen = 0;
  Clock::time_point give_up = Clock::now() + kGrace;
  while (Clock::now() < std::min(give_up, deadline) &&
         std::ranges::any_of(queues, &OpQueue::HasUnsubmitted)) {
    std::this_thread::sleep_for(kReceiveCheckInterval);
    check_interrupt();
    uint64_t progress = 0;
    for (const std::shared_ptr<OpQueue>& queue : queues) progress += queue->progress();
    if (std::exchange(seen, progress) != progress) give_up = Clock::now() + kGrace;
  }
}

size_t GroupState::WarnOfFailures(Which which, const char* what) {
  OpQueue::Failures all;
  for (const std::shared_ptr<OpQueue>& queue : SelectQueues(which)) {
    const OpQueue::Failures failures = queue->TakeFailures();
    all.count += failures.count;
    if (!all.first) all.first = failures.first;
  }
  if (all.count > 0) {
    Warn("rank " + std::to_string(rank_) + " ended a process group and dropped " +
             std::to_string(all.count) + " of its " + what,
         all.first);
  }
  return all.count;
}

void GroupState::RequireOpen() const {
  if (closed_) Fail("the process group has been destroyed");
  if (inherited()) Fail("the process group belongs to the process that forked this one");
}

}  // namespace hcclx::pytorch
