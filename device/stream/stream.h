// An in-order queue of resumable tasks. A thread that waits on a stream runs its tasks itself; the
// stream's worker takes over only what nobody is waiting for.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "base/backoff.h"
#include "base/status.h"
#include "device/device.h"

namespace hcclx::device {

enum class Progress : uint8_t { kBlocked, kAdvanced, kDone };

// A task that is destroyed before it has returned kDone was dropped from its stream.
class Task {
 public:
  Task() = default;
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  // Does a bounded amount of work and never waits. To fail, sets `error` and returns kDone.
  virtual Progress Poll(absl::Status& error) = 0;

  // True for user code, which may block and so runs on the worker alone.
  virtual bool NeedsWorker() const { return false; }

  // A task that wraps others shows those instead of itself.
  using Visitor = std::function<void(const Task&)>;
  virtual void Visit(const Visitor& visit) const { visit(*this); }
};

class Stream : public std::enable_shared_from_this<Stream> {
 public:
  // `on_failure` hears of each task that fails, before any later one runs. It must not wait.
  // A `polled` stream has no worker.
  Stream(Device& device, std::function<void(const absl::Status&)> on_failure, bool polled);
  ~Stream();

  Device& device() const { return device_; }
  bool polled() const { return polled_; }

  // Queues a T without allocating or waiting. Returns its position, for WaitFor.
  template <typename T, typename... Args>
  absl::StatusOr<uint64_t> Enqueue(Args&&... args) {
    std::unique_lock lock(queue_lock_);
    if (stopped()) [[unlikely]] {
      return RejectionStatus();
    }
    Construct<T>(std::forward<Args>(args)...);
    return Publish(lock);
  }

  // Like Enqueue, but if `try_inline` and the stream is idle, the caller polls the task first. Only
  // a task that this does not end is shown to `before_queueing` and queued.
  template <typename T, typename Hook, typename... Args>
  absl::Status RunOrEnqueue(bool try_inline, const Hook& before_queueing, Args&&... args) {
    std::unique_lock lock(queue_lock_);
    if (stopped()) [[unlikely]] {
      return RejectionStatus();
    }
    T& task = Construct<T>(std::forward<Args>(args)...);
    if (try_inline && idle() && Poll(task) == Progress::kDone) {
      task.~T();
    } else {
      before_queueing(task);
      Publish(lock);
    }
    return absl::OkStatus();
  }

  // Polls the first task once, unless another thread is doing so.
  Progress PollOnce() { return PollFirst(/*on_worker=*/false); }

  // For a caller that must not block. On a GPU a poll waits for the GPU, so the worker makes it.
  Progress PollOrWake() {
    if (device_.traits.is_host || polled_) return PollOnce();
    if (!idle()) WakeWorker();
    return Progress::kBlocked;
  }

  // Runs tasks until those up to `position` are done. False if the deadline came first.
  bool WaitFor(uint64_t position, Deadline deadline) {
    // Waiting for what is already done attends to nothing that is queued behind it.
    const bool reached = completed() >= position;
    if (reached && !idle()) return true;
    wait_count_.store(wait_count_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    if (reached && !eager_.load(std::memory_order_relaxed)) return true;
    return Wait(position, deadline);
  }

  // Shows up to `most` of the tasks behind the first. Only that one may call it, from its Poll.
  void VisitWaiting(size_t most, const Task::Visitor& visit) const;

  // Returns and clears the first failure since the last call.
  absl::Status TakeError() {
    return failed_.load(std::memory_order_acquire) ? TakeFailure() : absl::OkStatus();
  }

  // Returns it without clearing it.
  absl::Status PeekError();

  // Skips the queued tasks and refuses new ones. From now on TakeError always returns a failure:
  // this stream's own if it has one, or else `cause`.
  void Stop(absl::Status cause);

  // Drops the queued tasks, waiting only for a poll that is under way.
  void Drop();

  // Drops the queued tasks, refuses new ones and ends the worker.
  void Close();

  bool stopped() const { return stopped_.load(std::memory_order_acquire); }
  uint64_t enqueued() const { return enqueued_.load(std::memory_order_acquire); }
  uint64_t completed() const { return completed_.load(std::memory_order_acquire); }
  bool idle() const { return completed() >= enqueued(); }

 private:
  static constexpr size_t kTaskBytes = 368;

  struct Node {
    std::atomic<Node*> next{nullptr};
    Task* task = nullptr;
    alignas(std::max_align_t) std::byte storage[kTaskBytes];
  };

  template <typename T, typename... Args>
  T& Construct(Args&&... args) {
    static_assert(sizeof(T) <= kTaskBytes);
    if (unpublished_ == nullptr) unpublished_ = SpareNode();
    T* task = new (unpublished_->storage) T(std::forward<Args>(args)...);
    unpublished_->task = task;
    return *task;
  }

  template <typename T>
  Progress Poll(T& task) {
    absl::Status error;
    Progress progress = Progress::kDone;
    try {
      progress = task.Poll(error);
    } catch (const std::exception& exception) {
      error = Error(HCCL_E_INTERNAL, "a stream task failed: ", exception.what());
    }
    if (!error.ok()) [[unlikely]] {
      RecordFailure(error);
      on_failure_(error);
    }
    return progress;
  }

  absl::Status RejectionStatus();
  Node* SpareNode();
  uint64_t Publish(std::unique_lock<SpinLock>& lock);
  Progress PollFirst(bool on_worker);
  void Retire(Node* node);
  void RecordFailure(absl::Status error);
  absl::Status TakeFailure();
  bool Wait(uint64_t position, Deadline deadline);
  bool KeepWaiting(uint64_t position, Deadline deadline);
  bool TryWakeWorker();
  void WakeWorker();
  void Work();
  void RunOnWorker();

  // One list: spare nodes from `oldest_` to `last_done_`, then queued ones up to `newest_`.
  SpinLock queue_lock_;
  Node* oldest_;
  Node* newest_;
  Node* unpublished_ = nullptr;  // In no list. The next task is built here.
  uint64_t nodes_ = 1;
  bool parked_ = true;  // The worker sleeps until woken, or does not exist yet.
  std::atomic<bool> closed_{false};
  std::atomic<bool> stopped_{false};  // By Stop or Close.
  std::atomic<uint64_t> enqueued_{0};

  SpinLock poll_lock_;
  std::atomic<Node*> last_done_;
  std::atomic<uint64_t> completed_{0};
  std::atomic<bool> failed_{false};

  std::atomic<int> waiters_{0};
  std::atomic<uint64_t> wait_count_{0};  // Changes whenever a thread comes to wait.
  // Set once the program has left work unattended: then every enqueue wakes the worker.
  std::atomic<bool> eager_{false};
  std::atomic<Clock::time_point> woken_at_{};

  std::mutex mutex_;
  std::condition_variable wake_;
  bool woken_ = false;
  absl::Status error_;
  std::thread worker_;
  const std::function<void(const absl::Status&)> on_failure_;
  Device& device_;
  const bool polled_;
};

}  // namespace hcclx::device
