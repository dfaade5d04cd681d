// How much of its time a rank spends waiting, by which `hcclx status` finds a straggler.
#pragma once

#include <cmath>
#include <cstdint>
#include <utility>

#include "base/clock.h"

namespace hcclx::health {

struct WaitStats {
  // Lets the sums fade. `now_activity` changes whenever a call begins or ends; true if it has.
  bool Sample(uint64_t now_activity, Clock::time_point now) {
    constexpr double kHalfLifeSeconds = 30;
    const bool active = std::exchange(activity, now_activity) != now_activity;
    if (active) active_at = now;
    const double elapsed = Seconds(now - std::exchange(sampled_at, now));
    const double kept = std::exp2(-elapsed / kHalfLifeSeconds);
    observed_seconds = (observed_seconds + elapsed) * kept;
    waited_seconds *= kept;
    waited_times *= kept;
    return active;
  }

  uint64_t activity = 0;
  Clock::time_point active_at = CoarseNow();
  Clock::time_point sampled_at = active_at;
  double observed_seconds = 0;
  double waited_seconds = 0;
  double waited_times = 0;
};

}  // namespace hcclx::health
