// How every polling wait passes the time: spin, then yield, then sleep.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/clock.h"

namespace hcclx::inline base {

inline void CpuRelax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // Takes about as long as a pause, whereas most cores ignore `yield`.
#endif
}

class Backoff {
 public:
  // While one exists, ranks outnumber this host's cores and no wait spins.
  class Oversubscription {
   public:
    explicit Oversubscription(double ranks_per_core) {
      ++oversubscriptions_;
      ranks_per_core_ = static_cast<int>(ranks_per_core);
    }
    ~Oversubscription() { --oversubscriptions_; }
    Oversubscription(const Oversubscription&) = delete;
    Oversubscription& operator=(const Oversubscription&) = delete;
  };

  void Pause() {
    if (spinning()) {
      ++spins_;
      CpuRelax();
    } else {
      YieldOrSleep();
    }
  }

  // Call after progress.
  void Reset() { *this = Backoff(); }

  // The calling thread is waiting for these poll() events, perhaps among other things. Its next
  // sleep ends when they come.
  static void WakeOn(int socket, int16_t events);

  static bool oversubscribed() { return oversubscriptions_.load(std::memory_order_relaxed) > 0; }
  // How long a timer of this length should be here. Where hundreds of ranks share a core, their
  // timers alone would fill it, and starve the rank that they wait for.
  static Duration Stretch(Duration timer);
  bool spinning() const { return spins_ < kSpins && !oversubscribed(); }

 private:
  static constexpr uint32_t kSpins = 400;
  static inline std::atomic<int> oversubscriptions_{0};
  static inline std::atomic<int> ranks_per_core_{1};

  void YieldOrSleep();

  uint32_t spins_ = 0;
  Clock::time_point idle_since_;
};

// For sections that are short and almost never contended: one atomic exchange, no system call.
class SpinLock {
 public:
  bool try_lock() { return !held_.exchange(true, std::memory_order_acquire); }
  void lock() {
    if (!try_lock()) LockSlowly();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  [[gnu::cold, gnu::noinline]] void LockSlowly() {
    for (Backoff backoff; !try_lock();) backoff.Pause();
  }

  std::atomic<bool> held_{false};
};

}  // namespace hcclx::inline base
