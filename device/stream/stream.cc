#include "device/stream/stream.h"

#include <algorithm>
#include <system_error>
#include <utility>
#include <vector>

#include "base/lifetime.h"
#include "base/thread.h"

namespace hcclx::device {
namespace {

using std::chrono_literals::operator""us;
using std::chrono_literals::operator""ms;

constexpr uint64_t kSpareNodes = 64;
// Waking the worker costs more than a small collective, so it looks in by itself while tasks keep
// coming. With the timer's slack of 50 us and kPrompt, it notices one within 200 us.
constexpr Duration kLookEvery = 80us;
constexpr Duration kLookEveryIfOversubscribed = 5ms;
constexpr Duration kParkAfter = 10ms;
// Further workers end, so that a process may have thousands of streams that are seldom used.
constexpr int kMostParked = 16;
// A wait that follows its enqueue this soon shows that the worker was not needed.
constexpr Duration kPrompt = 20us;

// The streams that one thread has fed. While it waits on one it runs the others too, so that a
// thread can drive several ranks.
struct ThreadStreams {
  const Stream* latest = nullptr;
  std::vector<std::weak_ptr<Stream>> all;

  void Add(Stream& stream) {
    latest = &stream;
    std::erase_if(all, [&](const std::weak_ptr<Stream>& weak) {
      const std::shared_ptr<Stream> streams = weak.lock();
      return !streams || streams.get() == &stream || streams->idle();
    });
    all.push_back(stream.weak_from_this());
  }

  bool PollAll() const {
    bool advanced = false;
    for (const std::weak_ptr<Stream>& weak : all) {
      const std::shared_ptr<Stream> streams = weak.lock();
      if (streams && streams->PollOnce() != Progress::kBlocked) advanced = true;
    }
    return advanced;
  }
};

struct ParkedWorkers {
  std::atomic<int> count{0};
};

absl::Status Dropped() {
  return AclError(
      ACL_ERROR_RT_STREAM_NOT_COMPLETE,
      "queued tasks were dropped, because their stream was destroyed or its device reset");
}

}  // namespace

Stream::Stream(Device& device, std::function<void(const absl::Status&)> on_failure, bool polled)
    : oldest_(new Node),
      newest_(oldest_),
      last_done_(oldest_),
      on_failure_(std::move(on_failure)),
      device_(device),
      polled_(polled) {}

Stream::~Stream() {
  Close();
  delete unpublished_;
  while (oldest_ != nullptr) delete std::exchange(oldest_, oldest_->next.load());
}

absl::Status Stream::RejectionStatus() {
  if (closed_) return AclError(ACL_ERROR_RT_PARAM_INVALID, "the stream has been destroyed");
  if (stopped()) return PeekError();
  return AclError(ACL_ERROR_RT_STREAM_CAPTURED, "the stream began a capture during the call");
}

Stream::Node* Stream::SpareNode() {
  const Node* last_done = last_done_.load(std::memory_order_acquire);
  const auto pop = [&] {
    return std::exchange(oldest_, oldest_->next.load(std::memory_order_relaxed));
  };
  while (nodes_ > kSpareNodes && nodes_ - kSpareNodes > enqueued() - completed() &&
         oldest_ != last_done) {
    delete pop();
    --nodes_;
  }
  if (oldest_ != last_done) return pop();
  ++nodes_;
  return new Node;
}

uint64_t Stream::Publish(Task* task, std::unique_lock<SpinLock>& lock) {
  Node* node = std::exchange(unpublished_, nullptr);
  node->task = task;
  const uint64_t position = enqueued_.load(std::memory_order_relaxed) + 1;
  enqueued_.store(position, std::memory_order_release);
  node->next.store(nullptr, std::memory_order_relaxed);
  std::exchange(newest_, node)->next.store(node, std::memory_order_release);
  const bool eager = eager_.load(std::memory_order_relaxed);
  const bool wake = std::exchange(parked_, false) || eager;
  lock.unlock();
  if (polled_) return position;

  if (ThreadStreams& streams = PerThread<ThreadStreams>(); streams.latest != this) [[unlikely]]
    streams.Add(*this);
  if (wake) WakeWorker();
  if (eager) woken_at_.store(Clock::now(), std::memory_order_relaxed);
  return position;
}

void Stream::VisitWaiting(size_t most, const Task::Visitor& visit) const {
  const Node* node = last_done_.load()->next.load();
  for (; most > 0 && (node = node->next.load(std::memory_order_acquire)) != nullptr; --most) {
    node->task->Visit(visit);
  }
}

Progress Stream::PollFirst(bool on_worker) {
  const std::unique_lock lock(poll_lock_, std::try_to_lock);
  if (!lock) return Progress::kBlocked;
  Node* node = last_done_.load(std::memory_order_relaxed)->next.load(std::memory_order_acquire);
  if (node == nullptr) return Progress::kBlocked;
  if (stopped()) [[unlikely]] {
    Retire(node);
    return Progress::kDone;
  }
  if (!on_worker && node->task->NeedsWorker()) [[unlikely]] {
    TryWakeWorker();
    return Progress::kBlocked;
  }
  const Progress progress = Poll(*node->task);
  if (progress == Progress::kDone) Retire(node);
  return progress;
}

void Stream::Retire(Node* node) {
  std::destroy_at(node->task);
  last_done_.store(node, std::memory_order_release);
  completed_.store(completed_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
}

void Stream::RecordFailure(absl::Status error) {
  const std::lock_guard lock(mutex_);
  error_.Update(std::move(error));
  failed_.store(true, std::memory_order_release);
}

absl::Status Stream::TakeFailure() {
  const std::lock_guard lock(mutex_);
  if (stopped()) return error_;
  failed_.store(false, std::memory_order_relaxed);
  return std::exchange(error_, absl::OkStatus());
}

absl::Status Stream::PeekError() {
  if (!failed_.load(std::memory_order_acquire)) return absl::OkStatus();
  const std::lock_guard lock(mutex_);
  return error_;
}

void Stream::Stop(absl::Status cause) {
  const std::lock_guard lock(mutex_);
  error_.Update(std::move(cause));
  failed_ = true;
  state_ |= kStopped;
}

void Stream::Drop() {
  const std::lock_guard lock(poll_lock_);
  if (!idle()) RecordFailure(Dropped());
  while (Node* node = last_done_.load()->next.load()) Retire(node);
}

bool Stream::Abort(std::span<Stream*> streams, const absl::Status& cause, Deadline deadline) {
  std::ranges::sort(streams);  // Every thread takes the locks in the same order.
  std::vector<std::unique_lock<SpinLock>> held;
  held.reserve(streams.size());
  for (Stream* stream : streams) {
    for (Backoff backoff; !stream->poll_lock_.try_lock(); backoff.Pause()) {
      if (Clock::now() >= deadline) return false;
    }
    held.emplace_back(stream->poll_lock_, std::adopt_lock);
  }
  for (Stream* stream : streams) {
    const absl::Status earlier = stream->TakeError();
    stream->RecordFailure(earlier.ok() || earlier == cause
                              ? cause
                              : AclError(AclCodeOf(cause), cause.message(),
                                         ", after this failure: ", earlier.message()));
    while (Node* node = stream->last_done_.load()->next.load()) stream->Retire(node);
  }
  return true;
}

bool Stream::Wait(uint64_t position, Deadline deadline) {
  // Waiting for what is already done attends to nothing that is queued behind it.
  if (completed() >= position && !idle()) return true;
  if (const auto woken_at = woken_at_.load(std::memory_order_relaxed); woken_at != kNever) {
    woken_at_.store(kNever, std::memory_order_relaxed);
    if (Clock::now() - woken_at < kPrompt) eager_ = false;
  }
  if (completed() >= position) return true;
  waiters_.fetch_add(1, std::memory_order_relaxed);
  const bool reached = KeepWaiting(position, deadline);
  waiters_.fetch_sub(1, std::memory_order_acq_rel);
  if (!idle()) WakeWorker();
  return reached;
}

bool Stream::KeepWaiting(uint64_t position, Deadline deadline) {
  Backoff backoff;
  while (true) {
    const Progress progress = PollOnce();
    if (completed() >= position) return true;
    if (deadline != kNever && Clock::now() >= deadline) return false;
    const ThreadStreams& streams = PerThread<ThreadStreams>();
    if (progress != Progress::kBlocked || (streams.all.size() > 1 && streams.PollAll())) {
      backoff.Reset();
    } else {
      backoff.Pause();
    }
  }
}

// A stream without a worker could leave peers waiting with no word, so it fails instead.
bool Stream::TryWakeWorker() {
  try {
    const std::lock_guard lock(mutex_);
    if (closed_ || polled_) return true;
    woken_ = true;
    if (!worker_.joinable()) worker_ = StartThread("hcclx-stream", [this] { Work(); });
  } catch (const std::system_error& error) {
    Stop(Error(HCCL_E_SYSCALL, error.what()));
    return false;
  }
  wake_.notify_one();
  return true;
}

void Stream::WakeWorker() {
  if (!TryWakeWorker()) Drop();
}

// The worker is in one of three states:
// - looking: tasks have come lately. It checks on a timer, so an enqueue makes no system call.
// - parked: none has come for kParkAfter. It sleeps, and the next enqueue wakes it. If many
//   others are parked it ends instead, and the next enqueue starts another.
// - eager: it has found a task that nobody waited for. Every enqueue wakes it, until a wait follows
//   one promptly.
void Stream::Work() {
  Preemption preemption;
  Clock::time_point enqueued_at = Clock::now();
  uint64_t seen = 0;
  bool parked = false;
  while (!closed_) {
    // A look that may find nothing to do must take no core from the program.
    preemption.Allow(eager_.load(std::memory_order_relaxed));
    std::unique_lock lock(mutex_);
    const auto called = [&] { return woken_ || closed_; };
    if (std::exchange(parked, false)) {
      std::atomic<int>& others = ProcessWide<ParkedWorkers>().count;
      if (others++ < kMostParked) wake_.wait(lock, called);
      const bool needed = wake_.wait_for(lock, kParkAfter, called);
      --others;
      if (!needed) return worker_.detach();
    } else {
      wake_.wait_for(
          lock,
          Backoff::oversubscribed() ? Backoff::Stretch(kLookEveryIfOversubscribed) : kLookEvery,
          called);
    }
    const bool woken = std::exchange(woken_, false);
    lock.unlock();

    const bool unattended = !woken && Unattended();
    if (unattended) eager_ = true;
    if ((woken || unattended) && !idle()) {
      preemption.Allow(true);
      RunOnWorker();
    }
    const Clock::time_point now = Clock::now();
    if (const uint64_t count = enqueued(); std::exchange(seen, count) != count) enqueued_at = now;
    // If every enqueue wakes the worker, there is nothing to look for.
    if (now - enqueued_at >= kParkAfter || eager_.load(std::memory_order_relaxed)) {
      // A thread that waits wakes the worker if it leaves work behind. Reading the count by a write
      // makes that thread see every task that the worker has seen.
      const std::lock_guard queue(queue_lock_);
      parked = parked_ = idle() || waiters_.fetch_add(0) > 0;
    }
  }
}

// True if there is work, and no thread comes to wait for it promptly.
bool Stream::Unattended() const {
  const auto left = [&] { return waiters_.load(std::memory_order_relaxed) == 0 && !idle(); };
  if (!left()) return false;
  for (const Deadline deadline = After(kPrompt); left(); CpuRelax()) {
    if (Clock::now() >= deadline) return left();
  }
  return false;
}

void Stream::RunOnWorker() {
  Backoff backoff;
  while (!idle() && !closed_) {
    const Progress progress = PollFirst(/*on_worker=*/true);
    if (waiters_.load(std::memory_order_relaxed) > 0) return;
    if (progress == Progress::kBlocked) {
      backoff.Pause();
    } else {
      backoff.Reset();
    }
  }
}

void Stream::Close() {
  std::thread worker;
  {
    const std::lock_guard queue(queue_lock_);
    const std::lock_guard lock(mutex_);
    if (!idle()) {
      error_.Update(Dropped());
      failed_ = true;
    }
    closed_ = true;
    state_ |= kStopped;
    worker = std::move(worker_);
  }
  wake_.notify_one();
  if (worker.joinable()) worker.join();
  Drop();
}

}  // namespace hcclx::device
