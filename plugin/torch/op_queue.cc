#include "plugin/torch/op_queue.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "plugin/torch/thread_pool.h"

namespace hcclx::pytorch {
namespace {

constexpr Milliseconds kNoWait{0};
constexpr std::chrono::microseconds kShortestRetry{20};

}  // namespace

OpQueue::OpQueue(HcclComm comm) : comm_(comm) {
  BindThread();
  CheckAcl(api.aclrtCreateStream(&stream_));
}

void OpQueue::Push(std::shared_ptr<Operation> operation) {
  const Lock lock(mutex_);
  operations_.push_back(std::move(operation));
}

void OpQueue::Start() {
  Poll();
  const Lock lock(mutex_);
  if (operations_.empty()) return;
  // The runtime needs no help with a last call that is on the stream already.
  const Operation& first = *operations_.front();
  if (driven_ || operations_.size() > 1 || first.next_step_ < first.steps.size())
    RunInBackgroundLocked();
}

void OpQueue::Poll() {
  Lock lock(mutex_);
  while (!driven_ && !operations_.empty() && AdvanceFirst(lock, kNoWait)) {
  }
}

bool OpQueue::Wait(const Operation& operation, Clock::time_point deadline,
                   InterruptCheck check_interrupt) {
  Clock::time_point now = Clock::now();
  Clock::time_point next_check = now + kCheckInterval;
  while (true) {
    {
      Lock lock(mutex_);
      if (operation.done) return true;
      if (now >= deadline) {
        RunInBackgroundLocked();
        return false;
      }
      AdvanceFirst(lock, std::chrono::ceil<Milliseconds>(std::min(deadline, next_check) - now));
      if (operation.done) return true;
    }
    if (now = Clock::now(); now < next_check) continue;
    next_check = now + kCheckInterval;
    try {
      check_interrupt();
    } catch (...) {
      RunInBackground();
      throw;
    }
  }
}

bool OpQueue::Flush(Clock::time_point deadline, InterruptCheck check_interrupt) {
  Poll();
  Lock lock(mutex_);
  if (operations_.empty()) return true;
  const std::shared_ptr<Operation> last = operations_.back();
  lock.unlock();
  return Wait(*last, deadline, check_interrupt);
}

bool OpQueue::WhenDone(Operation& operation, std::function<void()> callback) {
  const Lock lock(mutex_);
  if (operation.done) return false;
  operation.callback_ = std::move(callback);
  // A callback that asks for a future is likely to wait for it, so that one must not queue behind
  // it.
  operation.callback_in_order_ = !ThreadPool::OwnsThisThread();
  RunInBackgroundLocked();
  return true;
}

void OpQueue::RunInBackground() {
  const Lock lock(mutex_);
  RunInBackgroundLocked();
}

void OpQueue::RunInBackgroundLocked() {
  if (operations_.empty() || std::exchange(in_background_, true)) return;
  ThreadPool::Get().Run([queue = shared_from_this()] {
    Lock lock(queue->mutex_);
    while (!queue->operations_.empty()) queue->AdvanceFirst(lock, kCheckInterval);
    queue->in_background_ = false;
  });
}

bool OpQueue::idle() {
  const Lock lock(mutex_);
  return operations_.empty();
}

void OpQueue::Close() {
  BindThread();
  api.aclrtDestroyStream(stream_);
}

// Advances the first operation, or waits for the thread that does. True if this thread ended it.
bool OpQueue::AdvanceFirst(Lock& lock, Milliseconds max_wait) {
  if (driven_) {
    driver_left_.wait_for(lock, max_wait);
    return false;
  }
  driven_ = true;
  Operation& operation = *operations_.front();
  lock.unlock();

  bool ended = true;
  try {
    ended = Advance(operation, max_wait);
  } catch (const std::exception&) {
    operation.error = std::current_exception();
  }
  if (ended) {
    if (operation.epilogue) std::exchange(operation.epilogue, nullptr)();
    operation.steps.clear();
  }

  lock.lock();
  driven_ = false;
  if (ended) {
    operation.done = true;
    if (ThreadPool::Job callback = std::exchange(operation.callback_, nullptr)) {
      const auto run = operation.callback_in_order_ ? &ThreadPool::RunInOrder : &ThreadPool::Run;
      (ThreadPool::Get().*run)(std::move(callback));
    }
    operations_.pop_front();
  }
  driver_left_.notify_all();
  return ended;
}

bool OpQueue::Advance(Operation& operation, Milliseconds max_wait) {
  BindThread();
  const Clock::time_point start = Clock::now();
  while (true) {
    if (operation.on_stream_ && !StreamIsDone(max_wait)) return false;
    operation.on_stream_ = false;
    if (operation.next_step_ == operation.steps.size()) return true;
    const StepResult result = operation.steps[operation.next_step_](comm_, stream_);
    if (result == StepResult::kRetry) {
      const Clock::duration waited = Clock::now() - start;
      if (waited >= max_wait) return false;
      std::this_thread::sleep_for(kShortestRetry + waited / 32);
    } else {
      ++operation.next_step_;
      operation.on_stream_ = result == StepResult::kQueued;
    }
  }
}

bool OpQueue::StreamIsDone(Milliseconds max_wait) {
  if (max_wait == kNoWait) {
    aclrtStreamStatus status = ACL_STREAM_STATUS_NOT_READY;
    CheckAcl(api.aclrtStreamQuery(stream_, &status));
    if (status != ACL_STREAM_STATUS_COMPLETE) return false;
    CheckAcl(api.aclrtSynchronizeStream(stream_));
    return true;
  }
  const aclError result = api.aclrtSynchronizeStreamWithTimeout(stream_, max_wait.count());
  if (result != ACL_ERROR_RT_STREAM_SYNC_TIMEOUT) {
    CheckAcl(result);
    return true;
  }
  api.aclGetRecentErrMsg();  // The end of a slice is no error: forget the text.
  return false;
}

}  // namespace hcclx::pytorch
