#include "plugin/torch/thread_pool.h"

#include <pthread.h>

#include <thread>

#include "base/lifetime.h"

namespace hcclx::pytorch {
namespace {

constexpr std::chrono::seconds kStartNextAfter{1};
constexpr std::chrono::seconds kExitWhenIdleFor{30};

thread_local bool in_pool = false;

}  // namespace

ThreadPool& ThreadPool::Get() { return ProcessWide<ThreadPool>(); }

bool ThreadPool::OwnsThisThread() { return in_pool; }

void ThreadPool::Run(Job job) {
  const std::lock_guard lock(mutex_);
  immediate_.push_back({std::move(job), /*is_callback=*/false});
  ++unfinished_;
  WakeOrStartThread();
}

void ThreadPool::RunCallback(Job callback, bool in_order) {
  const std::lock_guard lock(mutex_);
  (in_order ? ordered_ : immediate_).push_back({std::move(callback), /*is_callback=*/true});
  ++unfinished_;
  ++unfinished_callbacks_;
  WakeOrStartThread();
}

void ThreadPool::WaitForCallbacks(Clock::time_point deadline, InterruptCheck check_interrupt) {
  if (!in_pool) WaitForZero(unfinished_callbacks_, deadline, check_interrupt);
}

void ThreadPool::WaitForAll(InterruptCheck check_interrupt) {
  WaitForZero(unfinished_, kNever, check_interrupt);
}

void ThreadPool::WaitForZero(const size_t& count, Clock::time_point deadline,
                             InterruptCheck check_interrupt) {
  while (Clock::now() < deadline) {
    {
      std::unique_lock lock(mutex_);
      if (job_finished_.wait_for(lock, kCheckInterval, [&] { return count == 0; })) return;
    }
    check_interrupt();
  }
}

// Sees that one thread will look at the queues. Whoever takes a job passes this duty on.
void ThreadPool::WakeOrStartThread() {
  if (immediate_.empty() && ordered_.empty()) return;
  if (idle_threads_ > 0) return job_added_.notify_one();
  std::thread(&ThreadPool::ThreadMain, this).detach();
  ++idle_threads_;
}

void ThreadPool::ThreadMain() {
  in_pool = true;
  pthread_setname_np(pthread_self(), "hcclx-torch");
  std::unique_lock lock(mutex_);
  while (true) {
    if (immediate_.empty() && ordered_.empty()) {
      const bool expired = job_added_.wait_for(lock, kExitWhenIdleFor) == std::cv_status::timeout;
      if (expired && immediate_.empty() && ordered_.empty()) break;
      continue;
    }
    if (immediate_.empty() && Clock::now() < next_ordered_at_) {
      job_added_.wait_until(lock, Clock::time_point(next_ordered_at_));
      continue;
    }
    const bool ordered = immediate_.empty();
    std::deque<Entry>& queue = ordered ? ordered_ : immediate_;
    auto [job, is_callback] = std::move(queue.front());
    queue.pop_front();
    const uint64_t number = ordered ? ++ordered_started_ : 0;
    if (ordered) next_ordered_at_ = Clock::now() + kStartNextAfter;
    --idle_threads_;
    WakeOrStartThread();

    lock.unlock();
    job();
    job = nullptr;  // May take the GIL, to release what it captured.
    lock.lock();

    ++idle_threads_;
    if (ordered && number == ordered_started_) next_ordered_at_ = {};
    --unfinished_;
    if (is_callback) --unfinished_callbacks_;
    job_finished_.notify_all();
  }
  --idle_threads_;
}

}  // namespace hcclx::pytorch
