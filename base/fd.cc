#include "base/fd.h"

#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

namespace hcclx {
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

}  // namespace

Fd::Fd(int fd) : fd_(fd) {
  if (fd < 0 || fd >= kMostDescriptors) return;
  owned[fd / 64] |= uint64_t{1} << (fd % 64);
  int used = words_used;
  while (used <= fd / 64 && !words_used.compare_exchange_weak(used, fd / 64 + 1)) {
  }
}

Fd::~Fd() {
  if (fd_ < 0) return;
  if (fd_ < kMostDescriptors) owned[fd_ / 64] &= ~(uint64_t{1} << (fd_ % 64));
  close(fd_);
}

}  // namespace hcclx
