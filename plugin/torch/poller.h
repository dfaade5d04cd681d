// The one thread that advances the sends and receives that no caller is waiting for.
//
// It sweeps their queues. A sweep that finds nothing to do is followed by a pause, which grows with
// the time since anything happened, and the faster the more queues there are. The pause starts at
// zero while data streams, because the peer then waits for this thread. Otherwise it starts at a
// millisecond or more: the caller usually finishes a small message before a thread could wake.
//
// A link holds only a few tiles, so a sweep of all queues moves only a few large messages. Both
// ends therefore keep their queues in the order of their tags, and for a while poll only the
// neighbours of those that have advanced.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "plugin/torch/op_queue.h"

namespace hcclx::pytorch {

class Poller {
 public:
  // Never destroyed. A forked child gets its own.
  static Poller& Get();

  // Sweeps `queue` until it is empty. Follow it with Wake.
  void Add(MessageKey key, std::shared_ptr<OpQueue> queue);

  // Says that a queue has new work. A large message starts a sweep at once.
  void Wake(bool large);

 private:
  struct Entry {
    MessageKey key;
    std::shared_ptr<OpQueue> queue;
    bool likely = false;  // It or a neighbour has advanced.
  };

  struct SweepResult {
    int polled = 0;
    int advances = 0;
    bool large = false;  // A large message advanced.
  };

  void ThreadMain();
  SweepResult Sweep(bool only_likely);
  void SweepLikely(Clock::duration full_sweep_cost);
  Clock::duration PauseAfter(const SweepResult& sweep) const;
  Clock::duration ShortestLazyPause() const;

  std::vector<Entry> queues_;  // The thread's own, sorted by key.

  std::mutex mutex_;
  std::condition_variable wake_;
  bool started_ = false;
  std::vector<Entry> added_;
  Clock::time_point next_sweep_ = kNever;
  Clock::time_point last_activity_, last_streaming_;
  Clock::duration idle_cost_{};  // The CPU time of the last sweep that found nothing.
};

}  // namespace hcclx::pytorch
