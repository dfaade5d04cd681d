#include "plugin/torch/poller.h"

#include <pthread.h>

#include <algorithm>
#include <ctime>
#include <iterator>
#include <thread>

#include "base/lifetime.h"

namespace hcclx::pytorch {
namespace {

using std::chrono_literals::operator""us;
using std::chrono_literals::operator""ms;

constexpr Clock::duration kShortestSleep = 20us;
constexpr Clock::duration kSmallMessageDelay = 1ms;
constexpr Clock::duration kLongestCheapPause = 16ms;
constexpr Clock::duration kLongestPause = 1000ms;
// Sweeps that find nothing take these shares of a core: beside small messages, and in the end.
constexpr int kShortestPausePerCost = 32;
constexpr int kLongestPausePerCost = 1000;
constexpr int kIdlePerPause = 32;  // With one queue. With as many as this, each pause doubles.

constexpr int kFewQueues = 32;
constexpr int kLikelyTimePerCost = 32;

Clock::duration ThreadCpuTime() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

Poller& Poller::Get() { return ProcessWide<Poller>(); }

void Poller::Add(MessageKey key, std::shared_ptr<OpQueue> queue) {
  const std::lock_guard lock(mutex_);
  if (!started_) std::thread(&Poller::ThreadMain, this).detach();
  started_ = true;
  added_.push_back({key, std::move(queue)});
}

void Poller::Wake(bool large) {
  const Clock::time_point now = Clock::now();

  {
    const std::lock_guard lock(mutex_);
    last_activity_ = now;
    if (large) last_streaming_ = now;
    const Clock::time_point due = large ? now : now + ShortestLazyPause();
    if (next_sweep_ <= due) return;
    next_sweep_ = due;
  }
  wake_.notify_one();
}

void Poller::ThreadMain() {
  pthread_setname_np(pthread_self(), "hcclx-poller");
  std::unique_lock lock(mutex_);
  while (true) {
    while (Clock::now() < next_sweep_) wake_.wait_until(lock, Clock::time_point(next_sweep_));
    next_sweep_ = kNever;
    const bool any_added = !added_.empty();
    std::ranges::move(added_, std::back_inserter(queues_));
    added_.clear();
    lock.unlock();
    if (any_added) std::ranges::sort(queues_, {}, &Entry::key);

    std::this_thread::yield();
    const Clock::duration cpu_before = ThreadCpuTime();
    const SweepResult sweep = Sweep(/*only_likely=*/false);
    const Clock::duration cost = ThreadCpuTime() - cpu_before;
    if (sweep.large && sweep.polled > kFewQueues) SweepLikely(cost);
    const Clock::time_point now = Clock::now();

    lock.lock();
    if (sweep.advances == 0) idle_cost_ = cost;
    if (sweep.advances > 0) last_activity_ = now;
    if (sweep.advances > 1 || sweep.large) last_streaming_ = now;
    if (!queues_.empty()) next_sweep_ = std::min(next_sweep_, now + PauseAfter(sweep));
  }
}

Poller::SweepResult Poller::Sweep(bool only_likely) {
  SweepResult sweep;
  for (size_t i = 0; i < queues_.size(); ++i) {
    Entry& entry = queues_[i];
    if (only_likely && !entry.likely) continue;
    const OpQueue::PollResult result = entry.queue->PollIfUnattended();
    sweep.polled += result.polled ? 1 : 0;
    sweep.advances += result.advances;
    if (result.advances > 0 && result.large) {
      sweep.large = entry.likely = true;
      if (i > 0) queues_[i - 1].likely = true;
      if (i + 1 < queues_.size()) queues_[i + 1].likely = true;
    }
    if (result.empty) entry.queue = nullptr;
  }
  std::erase_if(queues_, [](const Entry& entry) { return entry.queue == nullptr; });
  return sweep;
}

// Ends when it has found nothing for as long as a full sweep takes, or the others are due.
void Poller::SweepLikely(Clock::duration full_sweep_cost) {
  const Clock::duration start = ThreadCpuTime();
  Clock::duration advanced_at = start;
  for (Clock::duration now = start;
       now - advanced_at < full_sweep_cost && now - start < full_sweep_cost * kLikelyTimePerCost;) {
    const bool advanced = Sweep(/*only_likely=*/true).advances > 0;
    if (!advanced) std::this_thread::yield();
    now = ThreadCpuTime();
    if (advanced) advanced_at = now;
  }
}

Clock::duration Poller::ShortestLazyPause() const {
  return std::clamp(idle_cost_ * kShortestPausePerCost, kSmallMessageDelay, kLongestPause);
}

Clock::duration Poller::PauseAfter(const SweepResult& sweep) const {
  if (sweep.advances > 0) return {};
  const Clock::time_point now = Clock::now();
  const auto share_of_time_since = [&](Clock::time_point then) {
    return (now - then) / kIdlePerPause * std::clamp(sweep.polled, 1, kIdlePerPause);
  };
  Clock::duration pause = std::max(share_of_time_since(last_activity_), ShortestLazyPause());
  if (sweep.polled > 0) pause = std::min(pause, share_of_time_since(last_streaming_));
  if (pause < kShortestSleep) return {};
  return std::min(pause,
                  std::clamp(idle_cost_ * kLongestPausePerCost, kLongestCheapPause, kLongestPause));
}

}  // namespace hcclx::pytorch
