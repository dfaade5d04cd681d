#include "plugin/torch/group_state.h"

#include <algorithm>
#include <future>
#include <limits>

#include "plugin/torch/thread_pool.h"

namespace hcclx::pytorch {
namespace {

constexpr std::chrono::seconds kGrace{2};

void IgnoreInterrupts() {}

int32_t ToInt32Ms(Milliseconds timeout) {
  return std::min<int64_t>(timeout.count(), std::numeric_limits<int32_t>::max());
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

void GroupState::CloseAll(InterruptCheck check_interrupt) {
  const Clock::time_point grace_ends = Clock::now() + kGrace;
  ThreadPool::Get().Drain(grace_ends, IgnoreInterrupts);
  auto& registry = ProcessWide<Registry>();
  std::unique_lock lock(registry.mutex);
  const std::vector<std::weak_ptr<GroupState>> groups = registry.groups;
  lock.unlock();
  for (const std::weak_ptr<GroupState>& weak : groups) {
    if (const std::shared_ptr<GroupState> group = weak.lock()) group->Close(grace_ends);
  }
  ThreadPool::Get().Drain(kNever, check_interrupt);
}

GroupState::GroupState(HcclComm comm, Milliseconds timeout)
    : comm_(comm), collectives_(std::make_shared<OpQueue>(comm)) {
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

std::shared_ptr<OpQueue> GroupState::Push(std::shared_ptr<Operation> operation,
                                          std::optional<MessageKey> key) {
  const std::lock_guard lock(mutex_);
  RequireOpen();
  std::shared_ptr<OpQueue> queue = key ? QueueFor(*key) : collectives_;
  if (!key) ++collectives_issued_;
  queue->Push(std::move(operation));
  return queue;
}

std::shared_ptr<OpQueue> GroupState::QueueFor(MessageKey key) {
  if (const auto found = messages_.find(key); found != messages_.end()) return found->second;
  const auto spare =
      std::ranges::find_if(messages_, [](auto& entry) { return entry.second->idle(); });
  std::shared_ptr<OpQueue> queue = spare == messages_.end() ? std::make_shared<OpQueue>(comm_)
                                                            : messages_.extract(spare).mapped();
  return messages_[key] = queue;
}

void GroupState::HostBarrier(Milliseconds timeout, InterruptCheck check_interrupt) {
  CallInterruptibly(
      [comm = comm_, timeout] { Check(api.HcclxHostBarrier(comm, ToInt32Ms(timeout))); },
      check_interrupt);
}

std::shared_ptr<GroupState> GroupState::Shrink(Milliseconds timeout,
                                               InterruptCheck check_interrupt) {
  const auto survivors = std::make_shared<std::shared_ptr<GroupState>>();
  CallInterruptibly(
      [self = shared_from_this(), timeout, survivors] {
        BindThread();
        HcclComm comm = nullptr;
        Check(api.HcclxCommShrink(self->comm_, ToInt32Ms(timeout), &comm));
        *survivors = Create(comm, self->timeout());
      },
      check_interrupt);
  return *survivors;
}

// The call runs in the pool, where it goes on if the wait is interrupted.
void GroupState::CallInterruptibly(std::function<void()> call, InterruptCheck check_interrupt) {
  RequireOpen();
  const auto task = std::make_shared<std::packaged_task<void()>>(std::move(call));
  std::future<void> result = task->get_future();
  ++blocking_calls_;
  ThreadPool::Get().Run([task] { (*task)(); });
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
  if (!closed_) Check(api.HcclxCommAbort(comm_));
}

void GroupState::FlushCollectives(InterruptCheck check_interrupt) {
  if (!inherited()) collectives_->Flush(kNever, check_interrupt);
}

void GroupState::Close() { Close(Clock::now() + kGrace); }

void GroupState::Close(Clock::time_point grace_ends) {
  if (inherited()) return;
  std::vector<std::shared_ptr<OpQueue>> queues = {collectives_};
  {
    const std::lock_guard lock(mutex_);
    if (closed_.exchange(true)) return;
    for (const auto& [key, queue] : messages_) queues.push_back(queue);
  }
  const bool ended = std::ranges::all_of(
      queues, [&](const auto& queue) { return queue->Flush(grace_ends, IgnoreInterrupts); });
  if (!ended || blocking_calls_ > 0) api.HcclxCommAbort(comm_);
  for (const std::shared_ptr<OpQueue>& queue : queues) {
    queue->Flush(kNever, IgnoreInterrupts);
    queue->Close();
  }
  api.HcclCommDestroy(comm_);
}

void GroupState::RequireOpen() const {
  if (closed_) Fail("the process group has been destroyed");
  if (inherited()) Fail("the process group belongs to the process that forked this one");
}

}  // namespace hcclx::pytorch
