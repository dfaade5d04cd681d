#include "base/backoff.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <thread>

namespace {

constexpr int kYieldsPerSlice = 100;
thread_local int yields = 0;

}  // namespace

// As under a hypervisor that runs the peer on our core: yielding does nothing, until the time slice
// runs out.
extern "C" int sched_yield() noexcept {
  if (++yields % kYieldsPerSlice == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  return 0;
}

namespace hcclx {
namespace {

// A wait that the peer ends in its time slice. True if it slept, which would have ended it sooner.
bool WaitSleeps() {
  Backoff backoff;
  while (backoff.spinning()) backoff.Pause();
  do {
    const int before = yields;
    backoff.Pause();
    if (yields == before) return true;
  } while (yields % kYieldsPerSlice != 0);
  return false;
}

TEST(Backoff, SleepsWhenEveryWaitCostsATimeSlice) {
  int waits = 0;
  while (waits < 100 && !WaitSleeps()) ++waits;
  EXPECT_LT(waits, 100);
  EXPECT_GT(yields, 0);
}

TEST(Backoff, WhenOversubscribedSamplingStillFindsLateYields) {
  const Backoff::Oversubscription oversubscription(4);
  std::thread([] {
    int waits = 0;
    for (; waits < 100; ++waits) {
      yields = kYieldsPerSlice - 1;  // So the next one is late.
      Backoff().Pause();
      if (yields < kYieldsPerSlice) break;
    }
    EXPECT_LT(waits, 100);
  }).join();
}

}  // namespace
}  // namespace hcclx
