#pragma once

#include <chrono>
#include <ctime>

namespace hcclx::inline base {

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;
using Deadline = Clock::time_point;

inline constexpr Duration kForever = Duration::max();
inline constexpr Deadline kNever = Deadline::max();

inline Deadline After(Duration wait) { return wait == kForever ? kNever : Clock::now() + wait; }

// Lags Clock::now() by up to a scheduler tick, and is several times cheaper.
inline Clock::time_point CoarseNow() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return Clock::time_point(std::chrono::seconds(now.tv_sec) +
                           std::chrono::nanoseconds(now.tv_nsec));
}

inline double Seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

}  // namespace hcclx::inline base
