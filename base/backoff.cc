#include "base/backoff.h"

#include <poll.h>
#include <sched.h>

#include <algorithm>
#include <bit>
#include <vector>

#include "base/lifetime.h"

namespace hcclx::inline base {
namespace {

using std::chrono_literals::operator""us;
using std::chrono_literals::operator""ms;

// Longer than a hypervisor's time slice. A virtual CPU that halts can take milliseconds to come
// back, which would make the peer wait long enough to sleep in its turn.
constexpr Duration kYieldFor = 30ms;
// These two grow with the ranks that share the core, because a turn takes longer when
// oversubscribed.
constexpr Duration kLateYield = 1ms;
constexpr Duration kShortestSleep = 20us;
constexpr Duration kLongestSleep = 5ms;
// When oversubscribed, polling a socket for longer only takes the core from those that would fill
// it.
constexpr Duration kPollSocketsFor = 300us;
constexpr size_t kMostSockets = 16;
constexpr int kStretchFromRanksPerCore = 32;
constexpr int kMostStretch = 64;

// A yield to another busy process gives away a whole time slice, whereas a sleeper preempts it on
// waking. And where a hypervisor has put the peer on the same core, only sleeping lets the peer
// run. So a thread whose yields keep coming back late sleeps instead, for longer each time.
class YieldRecord {
 public:
  bool avoids(Clock::time_point now) const { return now < avoid_until_; }

  // Reading the clock around every yield costs a small call when oversubscribed a tenth of its
  // time, so a thread whose record is clean only takes samples.
  bool SkipsTiming() { return late_ == 0 && ++untimed_ % kSampleEvery != 0; }

  void Add(bool late, Clock::time_point now) {
    late_ = static_cast<uint8_t>(late_ << 1 | (late ? 1 : 0));
    if (late_ == 0) avoid_for_ = kFirstAvoidance;
    if (!late || std::popcount(late_) < kTooManyLate) return;
    avoid_until_ = now + avoid_for_;
    avoid_for_ = std::min(2 * avoid_for_, kLongestAvoidance);
  }

 private:
  static constexpr int kTooManyLate = 3;
  static constexpr int kSampleEvery = 8;
  static constexpr Duration kFirstAvoidance = 8ms;
  static constexpr Duration kLongestAvoidance = 32ms;

  uint8_t late_ = 0;  // One bit for each of the last yields.
  uint8_t untimed_ = 0;
  Duration avoid_for_ = kFirstAvoidance;
  Clock::time_point avoid_until_;
};

struct Waiter {
  YieldRecord yields;
  std::vector<pollfd> sockets;  // Those found unready since the last rest.

  void Sleep(Duration most) {
    const Duration length = std::min(most, Backoff::Stretch(kLongestSleep));
    const timespec limit = {.tv_nsec = length / std::chrono::nanoseconds(1)};
    ppoll(sockets.data(), sockets.size(), &limit, nullptr);
  }
};

}  // namespace

Duration Backoff::Stretch(Duration timer) {
  if (!oversubscribed()) return timer;
  const int ranks_per_core = ranks_per_core_.load(std::memory_order_relaxed);
  return timer * std::clamp(ranks_per_core / kStretchFromRanksPerCore, 1, kMostStretch);
}

void Backoff::WakeOn(int socket, int16_t events) {
  std::vector<pollfd>& sockets = PerThread<Waiter>().sockets;
  if (const auto known = std::ranges::find(sockets, socket, &pollfd::fd); known != sockets.end()) {
    known->events = static_cast<int16_t>(known->events | events);
  } else if (sockets.size() < kMostSockets) {
    sockets.push_back({.fd = socket, .events = events});
  }
}

void Backoff::YieldOrSleep() {
  Waiter& waiter = PerThread<Waiter>();
  // Only at the start of a wait, so that a long one still comes to sleep.
  if (oversubscribed() && idle_since_ == Clock::time_point() && waiter.sockets.empty() &&
      waiter.yields.SkipsTiming()) {
    sched_yield();
    return;
  }
  const Clock::time_point now = Clock::now();
  const bool first = idle_since_ == Clock::time_point();
  if (first) idle_since_ = now;
  const Duration waited = now - idle_since_;
  const int ranks_per_core =
      oversubscribed() ? std::max(ranks_per_core_.load(std::memory_order_relaxed), 1) : 1;
  if (oversubscribed() && !waiter.sockets.empty() && waited > kPollSocketsFor) {
    // The limit is for whatever else the thread waits for.
    waiter.Sleep(3 * waited);
  } else if (waited > kYieldFor || waiter.yields.avoids(now)) {
    // Oversleeping adds a fixed share to the wait, so peers need no doorbell on their fast path.
    waiter.Sleep(std::max(waited / 32, kShortestSleep * ranks_per_core));
  } else {
    sched_yield();
    const Clock::time_point back = Clock::now();
    const bool late = back - now > kLateYield * std::max(ranks_per_core / 4, 1);
    // The thousands of prompt yields in one time slice must not drown the late one that ends it.
    if (late || first || oversubscribed()) waiter.yields.Add(late, back);
  }
  waiter.sockets.clear();
}

}  // namespace hcclx::inline base
