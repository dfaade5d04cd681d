// Every open communicator of this process, whatever its job. This is how a chain of waits crosses
// from one communicator into another. Threads of one process are different ranks if their devices
// differ.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "base/lifetime.h"
#include "hcomm/health/comm_health.h"

namespace hcclx::health {

class ProcessRegistry {
 public:
  // A rank that opens a communicator has got over its last error.
  void Add(const CommHealth& health) {
    const std::lock_guard lock(mutex_);
    communicators_.push_back(&health);
    last_errors_.erase(health.device());
    refusals_.erase(health.device());
  }

  // True if a call of its rank has failed, on any communicator.
  bool Remove(const CommHealth& health) {
    const std::lock_guard lock(mutex_);
    std::erase(communicators_, &health);
    closed_calls_[health.device()] += health.history.added();
    return !last_errors_[health.device()].empty();
  }

  void SetLastError(int32_t device, std::string text) {
    const std::lock_guard lock(mutex_);
    last_errors_[device] = std::move(text);
    refusals_.erase(device);
  }

  // Peers' diagnoses quote `text` until the rank makes another call. `device` is the calling
  // thread's, and counts only in a process that has ranks on several.
  void SetRefusal(int32_t device, std::string text) {
    const std::lock_guard lock(mutex_);
    const auto like_first = [&](const CommHealth* health) {
      return health->device() == communicators_[0]->device();
    };
    if (!communicators_.empty() && std::ranges::all_of(communicators_, like_first))
      device = communicators_[0]->device();
    // A call that is refused with the diagnosis adds nothing to it.
    const std::string& diagnosis = last_errors_[device];
    if (!diagnosis.empty() && text.ends_with(diagnosis)) return;
    refusals_[device] = {std::move(text), CallsOf(device)};
  }

  // Says what may be keeping the device's rank from its calls.
  void AddWaitInfo(int32_t device, wire::Reply& reply) {
    const std::lock_guard lock(mutex_);
    const Refusal& refusal = refusals_[device];
    const bool current = !refusal.text.empty() && refusal.calls == CallsOf(device);
    reply.set_last_error(current ? refusal.text : last_errors_[device]);
    for (const CommHealth* health : communicators_) {
      if (health->device() != device) continue;
      const std::optional<wire::Wait> wait = health->LongestWait();
      if (wait && wait->seconds() > reply.elsewhere().seconds()) *reply.mutable_elsewhere() = *wait;
    }
  }

  // Replaces that by the wait behind which the asker's own counterpart is queued, if there is one.
  void FindWaitAhead(const wire::Query& query, uint32_t rank, wire::Reply& reply) {
    const std::lock_guard lock(mutex_);
    for (const CommHealth* health : communicators_) {
      if (const std::optional<wire::Wait> wait = health->WaitAheadOf(query, rank)) {
        *reply.mutable_elsewhere() = *wait;
        return reply.set_queued_behind(true);
      }
    }
  }

 private:
  struct Refusal {
    std::string text;
    uint64_t calls = 0;  // CallsOf at the time.
  };

  uint64_t CallsOf(int32_t device) {
    uint64_t calls = closed_calls_[device];
    for (const CommHealth* health : communicators_) {
      if (health->device() == device) calls += health->history.added();
    }
    return calls;
  }

  std::mutex mutex_;  // Taken before any communicator's.
  std::vector<const CommHealth*> communicators_;
  std::map<int32_t, std::string> last_errors_;
  std::map<int32_t, Refusal> refusals_;
  std::map<int32_t, uint64_t> closed_calls_;
};

}  // namespace hcclx::health
