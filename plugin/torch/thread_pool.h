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

  // Runs after the earlier jobs of its kind, so that callbacks which start collectives do so in the
  // same order on every rank. A job that blocks for long is overtaken: it may be waiting for this.
  void RunInOrder(Job job);

  // Waits until no job is queued or running, or until the deadline.
  void Drain(Clock::time_point deadline, InterruptCheck check_interrupt);

 private:
  void WakeOrStartThread();
  void ThreadMain();

  std::mutex mutex_;
  std::condition_variable work_, drained_;
  std::deque<Job> immediate_, ordered_;
  size_t idle_threads_ = 0;
  size_t unfinished_ = 0;
  uint64_t ordered_started_ = 0;
  Clock::time_point next_ordered_at_;
};

}  // namespace hcclx::pytorch
