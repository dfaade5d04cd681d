// The stream of bytes under a TCP link. It outlasts its connections: see socket_cache.h.
#pragma once

#include <sys/uio.h>

#include <atomic>
#include <optional>
#include <span>
#include <vector>

#include "base/backoff.h"
#include "base/lifetime.h"
#include "base/status.h"
#include "transport/tcp/socket_cache.h"

namespace hcclx::transport {

class LinkSocket {
 public:
  LinkSocket();
  ~LinkSocket();
  LinkSocket(const LinkSocket&) = delete;
  LinkSocket& operator=(const LinkSocket&) = delete;

  // For the link. They never wait. If they move nothing and the socket is closed, the link should
  // connect in the current generation.
  absl::StatusOr<size_t> Send(std::span<iovec> parts);
  absl::StatusOr<size_t> Receive(std::span<std::byte> into);
  bool closed() const { return state_ == State::kClosed; }
  uint32_t generation() const { return generation_; }
  bool inherited() const { return fork_generation_ != ForkGeneration(); }

  // For the cache.
  static uint64_t OpenInProcess();  // Not counting those that are closing.
  uint64_t last_use() const { return last_use_.load(std::memory_order_relaxed); }
  void Adopt(uint32_t generation, Fd connection);
  std::optional<CloseRequest> BeginClose();
  void EndClose(uint32_t generation, bool closed);
  bool CloseIfDrained(const CloseRequest& theirs);

 private:
  enum class State : uint8_t { kClosed, kOpen, kClosing };

  void NoteUse();
  void SetState(State state);
  void SetAsideUnread();
  void Close();

  const uint32_t fork_generation_ = ForkGeneration();
  const std::atomic<uint64_t>&
      connections_;  // That the process has made: the clock of `last_use_`.
  std::atomic<uint64_t> last_use_{0};

  SpinLock lock_;  // For all changes to the rest.
  std::atomic<State> state_{State::kClosed};
  std::atomic<uint32_t> generation_{0};
  Fd socket_;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;  // From the kernel.
  std::vector<std::byte> set_aside_;
  size_t set_aside_read_ = 0;
  uint64_t attempts_ = 0;
  uint64_t refused_attempt_ = 0;  // The peer's latest.
};

}  // namespace hcclx::transport
