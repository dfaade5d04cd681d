#pragma once

#include <utility>

namespace hcclx::inline base {

// While one exists, no new descriptor gets a number from 0 to 2, where the program's printf would
// write to it. Closed ones are filled with placeholders on which reads and writes fail as before.
// Hold one around any call that opens descriptors, a library's included. Keeps errno.
class StdioGuard {
 public:
  StdioGuard();
  ~StdioGuard();
  StdioGuard(const StdioGuard&) = delete;
  StdioGuard& operator=(const StdioGuard&) = delete;
};

// Owns a descriptor. A forked child closes its copy at once: otherwise a child that outlived a rank
// would keep that rank's sockets open, and hide its death.
class Fd {
 public:
  // Takes what `open` returns, under a StdioGuard. Empty, with errno set, if that is negative.
  template <typename Function>
  static Fd Open(Function open) {
    const StdioGuard guard;
    return Fd(static_cast<int>(open()));
  }

  Fd() = default;
  explicit Fd(int fd);
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  // The caller closes it, and a forked child no longer does.
  int Release();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Raises the soft limit on descriptors to the hard one: a rank may need a few for every peer.
void RaiseDescriptorLimit();

}  // namespace hcclx::inline base
