// The threads that work while no caller is waiting. Any job may block, so the pool grows on demand.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

#include "plugin/torch/runtime.h"

namespace hcclx::pytorch {

class ThreadPool {
 public:
  using Job = std::function<void()>;

  // Never destroyed. A forked child gets its own.
  static ThreadPool& Get();
  static bool OwnsThisThread();

  void Run(Job job);

  // With `in_order`, it runs after the earlier such callbacks, so that those which start
  // collectives do so in the same order on every rank. One that blocks for a second no longer holds
  // up the next: it may be waiting for it.
  void RunCallback(Job callback, bool in_order);

  // These wait until no callback, or no job of any kind, is queued or running.
  void WaitForCallbacks(Clock::time_point deadline, InterruptCheck check_interrupt);
  void WaitForAll(InterruptCheck check_interrupt);

 private:
  struct Entry {
    Job job;
    bool is_callback;
  };

  void WaitForZero(const size_t& count, Clock::time_point deadline, InterruptCheck check_interrupt);
  void WakeOrStartThread();
  void ThreadMain();

  std::mutex mutex_;
  std::condition_variable job_added_, job_finished_;
  std::deque<Entry> immediate_, ordered_;
  size_t idle_threads_ = 0;
  size_t unfinished_ = 0;
  size_t unfinished_callbacks_ = 0;
  uint64_t ordered_started_ = 0;
  Clock::time_point next_ordered_at_;
};

}  // namespace hcclx::pytorch
