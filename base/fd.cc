#include "base/fd.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cerrno>
#include <cstdint>
#include <mutex>

#include "base/lifetime.h"

namespace hcclx::inline base {
namespace {

constexpr int kMostDescriptors = 1 << 20;  // Linux's default ceiling, fs.nr_open.

// One bit per descriptor; lock-free, because the child reads it right after fork().
std::array<std::atomic<uint64_t>, kMostDescriptors / 64> owned;
std::atomic<int> words_used{0};

void CloseOwned() {
  for (int word = 0; word < words_used; ++word) {
    for (uint64_t bits = owned[word].exchange(0); bits != 0; bits &= bits - 1) {
      close(word * 64 + std::countr_zero(bits));
    }
  }
}

[[maybe_unused]] const int kForkHook = pthread_atfork(nullptr, nullptr, CloseOwned);

// Guards share them, or one could free a number while another's call is under way.
struct Placeholders {
  std::mutex mutex;
  int guards = 0;
  std::array<Fd, STDERR_FILENO + 1> fds;
};

}  // namespace

StdioGuard::StdioGuard() {
  const int saved = errno;
  auto& placeholders = ProcessWide<Placeholders>();
  const std::lock_guard lock(placeholders.mutex);
  ++placeholders.guards;
  for (int number = 0; number <= STDERR_FILENO; ++number) {
    if (fcntl(number, F_GETFD) >= 0) continue;
    placeholders.fds[number].Release();  // The program has closed it.
    placeholders.fds[number] = Fd(open("/", O_PATH | O_CLOEXEC));
  }
  errno = saved;
}

StdioGuard::~StdioGuard() {
  const int saved = errno;
  auto& placeholders = ProcessWide<Placeholders>();
  const std::lock_guard lock(placeholders.mutex);
  if (--placeholders.guards > 0) return;
  for (Fd& fd : placeholders.fds) {
    // The program may have put a file of its own there meanwhile, with dup2.
    if (fd && (fcntl(fd.get(), F_GETFL) & O_PATH) == 0) fd.Release();
    fd = Fd();
  }
  errno = saved;
}

Fd::Fd(int fd) : fd_(fd) {
  if (fd < 0 || fd >= kMostDescriptors) return;
  owned[fd / 64] |= uint64_t{1} << (fd % 64);
  int used = words_used;
  while (used <= fd / 64 && !words_used.compare_exchange_weak(used, fd / 64 + 1)) {
  }
}

Fd::~Fd() {
  if (fd_ >= 0) close(Release());
}

int Fd::Release() {
  if (fd_ >= 0 && fd_ < kMostDescriptors) owned[fd_ / 64] &= ~(uint64_t{1} << (fd_ % 64));
  return std::exchange(fd_, -1);
}

void RaiseDescriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, kMostDescriptors));
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace hcclx::inline base
