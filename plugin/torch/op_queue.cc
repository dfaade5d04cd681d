#include "plugin/torch/op_queue.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/lifetime.h"
#include "plugin/torch/poller.h"
#include "plugin/torch/thread_pool.h"

namespace hcclx::pytorch {
namespace {

constexpr Milliseconds kNoWait{0};
constexpr std::chrono::microseconds kShortestRetry{20};
constexpr int kMostPollsInARow = 16;
// Longer than a poll that finds nothing, and shorter than one that copies a tile.
constexpr std::chrono::microseconds kSlowPoll{4};

// The queues of the large messages that one thread has started last.
struct OwnLargeMessages {
  static constexpr size_t kMost = 16;

  void Add(std::weak_ptr<OpQueue> queue) {
    if (queues.size() == kMost) queues.pop_front();
    queues.push_back(std::move(queue));
  }

  std::deque<std::weak_ptr<OpQueue>> queues;
};

uint64_t BytesSent(HcclComm comm) {
  uint64_t bytes = 0;
  api.HcclxCommGetBytesSent(comm, "all", &bytes);
  return bytes;
}

}  // namespace

OpQueue::OpQueue(HcclComm comm, Kind kind) : comm_(comm), kind_(kind) {
  BindThread();
  if (kind == Kind::kMessages) {
    Check(api.HcclxCreatePolledStream(&stream_));
  } else {
    CheckAcl(api.aclrtCreateStream(&stream_));
  }
  CheckAcl(api.HcclxStreamDisableChecks(stream_));
}

bool OpQueue::Reserve() {
  const Lock lock(mutex_);
  return operations_.empty() && !std::exchange(driven_, true);
}

void OpQueue::Release(const std::exception_ptr& error, std::shared_ptr<Operation> rest) {
  const Lock lock(mutex_);
  driven_ = false;
  if (rest) {
    operations_.push_front(std::move(rest));
  } else {
    CountEnded(error);
  }
  driver_left_.notify_all();
}

void OpQueue::Push(std::shared_ptr<Operation> operation) {
  const Lock lock(mutex_);
  operations_.push_back(std::move(operation));
}

void OpQueue::Start() {
  Poll();
  const Lock lock(mutex_);
  if (operations_.empty()) return;
  if (operations_.back()->large) PerThread<OwnLargeMessages>().Add(weak_from_this());
  // A stream's own thread finishes a last call that is on it already.
  const Operation& first = *operations_.front();
  if (kind_ == Kind::kMessages || driven_ || operations_.size() > 1 ||
      first.next_step_ < first.steps.size()) {
    RunInBackgroundLocked();
  }
}

void OpQueue::Poll() {
  Lock lock(mutex_);
  while (!driven_ && !operations_.empty() && AdvanceFirst(lock, kNoWait)) {
  }
}

OpQueue::PollResult OpQueue::PollIfUnattended() {
  PollResult result;
  Lock lock(mutex_);
  for (int polls = 0; polls < kMostPollsInARow; ++polls) {
    if (waiters_ > 0 || driven_ || operations_.empty()) break;
    result.polled = true;
    result.large |= operations_.front()->large;
    if (!PollShowsProgress(lock)) break;
    ++result.advances;
    ++progress_;
  }
  result.empty = operations_.empty();
  in_background_ = !result.empty;
  return result;
}

// In an exchange, the peer needs this rank's send while this thread waits for the receive. Polling
// both here keeps two threads from contending for one link.
void OpQueue::PollWithOwnLargeMessages(const Operation& operation, Clock::time_point deadline) {
  constexpr Milliseconds kWhileQuietFor{1};
  std::vector<std::shared_ptr<OpQueue>> queues = {shared_from_this()};
  std::erase_if(PerThread<OwnLargeMessages>().queues, [&](const std::weak_ptr<OpQueue>& weak) {
    const std::shared_ptr<OpQueue> queue = weak.lock();
    if (!queue || queue->idle()) return true;
    if (queue.get() != this) queues.push_back(queue);
    return false;
  });
  if (queues.size() == 1) return;
  for (const std::shared_ptr<OpQueue>& queue : queues) {
    const Lock lock(queue->mutex_);
    ++queue->waiters_;
  }
  Clock::time_point give_up = Clock::now() + kWhileQuietFor;
  while (!operation.done && Clock::now() < std::min(give_up, deadline)) {
    bool advanced = false;
    for (const std::shared_ptr<OpQueue>& queue : queues) {
      Lock lock(queue->mutex_);
      if (!queue->driven_ && !queue->operations_.empty())
        advanced |= queue->PollShowsProgress(lock);
    }
    if (advanced) {
      give_up = Clock::now() + kWhileQuietFor;
    } else {
      std::this_thread::yield();
    }
  }
  for (const std::shared_ptr<OpQueue>& queue : queues) {
    const Lock lock(queue->mutex_);
    --queue->waiters_;
    if (queue.get() != this) queue->RunInBackgroundLocked();
  }
}

// A query says only whether a stream is done, but the poller must not pause in the middle of a
// large message. A wrong guess here costs time, and nothing else.
bool OpQueue::PollShowsProgress(Lock& lock) {
  if (!operations_.front()->large) return AdvanceFirst(lock, kNoWait);
  if (operations_.front()->key->sends) {
    const uint64_t before = BytesSent(comm_);
    return AdvanceFirst(lock, kNoWait) || BytesSent(comm_) != before;
  }
  // Twice, because a cold cache makes one poll slow too.
  for (int polls = 0; polls < 2; ++polls) {
    const Clock::time_point start = Clock::now();
    if (AdvanceFirst(lock, kNoWait)) return true;
    if (Clock::now() - start < kSlowPoll) return false;
  }
  return true;
}

bool OpQueue::Wait(const Operation& operation, Clock::time_point deadline,
                   InterruptCheck check_interrupt) {
  Clock::time_point now = Clock::now();
  Clock::time_point next_check = now + kCheckInterval;
  if (operation.large) PollWithOwnLargeMessages(operation, std::min(deadline, next_check));
  std::exception_ptr interrupt;
  Lock lock(mutex_);
  ++waiters_;
  while (!operation.done && now < deadline && !interrupt) {
    AdvanceFirst(lock, std::chrono::ceil<Milliseconds>(std::min(deadline, next_check) - now));
    if (operation.done) break;
    if (now = Clock::now(); now < next_check) continue;
    next_check = now + kCheckInterval;
    --waiters_;  // The check can wait long for the GIL, or run a signal handler that blocks.
    lock.unlock();
    try {
      check_interrupt();
    } catch (const std::exception&) {
      interrupt = std::current_exception();
    }
    lock.lock();
    ++waiters_;
  }
  --waiters_;
  if (!operation.done || kind_ == Kind::kMessages) RunInBackgroundLocked();
  if (!interrupt) return operation.done;
  interrupted_ = !operations_.empty();
  std::rethrow_exception(interrupt);
}

bool OpQueue::Flush(Clock::time_point deadline, InterruptCheck check_interrupt) {
  Poll();
  Lock lock(mutex_);
  // A reservation lasts for about one kCheckInterval at most.
  const auto released = [this, seen = progress_] {
    return !driven_ || !operations_.empty() || progress_ != seen;
  };
  if (!driver_left_.wait_until(lock, deadline, released)) return false;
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

void OpQueue::Observe(Operation& operation, std::function<void(bool)> observer) {
  Lock lock(mutex_);
  if (!operation.done) return operation.observer_.swap(observer);
  lock.unlock();
  observer(!operation.error);
}

void OpQueue::RunInBackground() {
  const Lock lock(mutex_);
  RunInBackgroundLocked();
}

void OpQueue::RunInBackgroundLocked() {
  if (operations_.empty()) return;
  if (kind_ == Kind::kMessages) {
    if (!in_background_) Poller::Get().Add(*operations_.front()->key, shared_from_this());
    in_background_ = true;
    return Poller::Get().Wake(operations_.front()->large);
  }
  if (std::exchange(in_background_, true)) return;
  ThreadPool::Get().Run([queue = shared_from_this()] {
    Lock lock(queue->mutex_);
    while (!queue->operations_.empty()) queue->AdvanceFirst(lock, kCheckInterval);
    queue->in_background_ = false;
  });
}

bool OpQueue::idle() {
  const Lock lock(mutex_);
  return operations_.empty() && !driven_;
}

bool OpQueue::interrupted() {
  const Lock lock(mutex_);
  return interrupted_;
}

uint64_t OpQueue::progress() {
  const Lock lock(mutex_);
  return progress_;
}

bool OpQueue::HasUnsubmitted() {
  const Lock lock(mutex_);
  return !operations_.empty() && !operations_.back()->submitted_;
}

OpQueue::Failures OpQueue::TakeFailures() {
  const Lock lock(mutex_);
  return std::exchange(failures_, {});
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
  if (ended && operation.observer_) {
    lock.unlock();
    std::exchange(operation.observer_, nullptr)(!operation.error);
    lock.lock();
  }
  driven_ = false;
  if (ended) {
    operation.done = true;
    if (ThreadPool::Job callback = std::exchange(operation.callback_, nullptr)) {
      ThreadPool::Get().RunCallback(std::move(callback), operation.callback_in_order_);
    }
    CountEnded(operation.error);
    operations_.pop_front();
    if (operations_.empty()) interrupted_ = false;
  }
  driver_left_.notify_all();
  return ended;
}

void OpQueue::CountEnded(const std::exception_ptr& error) {
  if (error && ++failures_.count == 1) failures_.first = error;
  ++progress_;
}

bool OpQueue::Advance(Operation& operation, Milliseconds max_wait) {
  BindThread();
  const Clock::time_point start = Clock::now();
  while (true) {
    if (operation.on_stream_ && !StreamIsDone(max_wait)) return false;
    operation.on_stream_ = false;
    if (operation.next_step_ == operation.steps.size()) return true;
    if (drop_unsubmitted_ && !operation.submitted_) {
      Fail("the process group was destroyed before any message matched this receive");
    }
    const StepResult result = operation.steps[operation.next_step_](comm_, stream_);
    if (result == StepResult::kRetry) {
      const Clock::duration waited = Clock::now() - start;
      if (waited >= max_wait) return false;
      std::this_thread::sleep_for(kShortestRetry + waited / 32);
    } else {
      ++operation.next_step_;
      operation.on_stream_ = result == StepResult::kQueued;
      if (operation.on_stream_) operation.submitted_.store(true, std::memory_order_release);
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
  api.aclGetRecentErrMsg();  // An expired interval is no error: forget the text.
  return false;
}

}  // namespace hcclx::pytorch
