#include "test/mixer/signal_timer.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <ctime>
#include <stdexcept>

namespace hcclx::test::mixer {
namespace {

// The kernel's own CPU timers fire only at its ticks, which are longer than most calls.
constexpr itimerspec kOneLook = {{}, {0, 50'000}};

std::atomic<int> pending_signal = 0;
std::atomic<int64_t> due_at = 0;
std::atomic<timer_t> timer;

int64_t CpuMicroseconds() {
  timespec time = {};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return time.tv_sec * 1'000'000 + time.tv_nsec / 1000;
}

void Look(int /*signal*/) {
  if (CpuMicroseconds() < due_at) {
    timer_settime(timer, 0, &kOneLook, nullptr);
  } else {
    kill(getpid(), pending_signal.exchange(0));
  }
}

}  // namespace

void SignalAfterCpuTime(int signal, uint64_t microseconds) {
  struct sigaction action = {};
  action.sa_handler = Look;
  action.sa_flags = SA_RESTART;
  timer_t created = {};
  if (sigaction(SIGALRM, &action, nullptr) != 0 ||
      timer_create(CLOCK_MONOTONIC, nullptr, &created) != 0) {
    throw std::runtime_error("cannot make a timer");
  }
  timer = created;
  pending_signal = signal;
  due_at = CpuMicroseconds() + microseconds;
  timer_settime(created, 0, &kOneLook, nullptr);
}

void AwaitSignal() {
  while (pending_signal != 0) usleep(1);
}

}  // namespace hcclx::test::mixer
