#pragma once

#include <utility>

namespace hcclx {

// Owns a descriptor. A forked child closes its copy at once: otherwise a child that outlived a rank
// would keep that rank's sockets open, and hide its death.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd);
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

}  // namespace hcclx
