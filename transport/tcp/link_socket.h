// The stream of bytes under a TCP link. It outlasts its socket, which the SocketCache may close.
#pragma once

#include <sys/uio.h>

#include <atomic>
#include <optional>
#include <span>

#include "base/backoff.h"
#include "base/lifetime.h"
#include "transport/link_connector.h"

namespace hcclx::transport {

class LinkSocket {
 public:
  LinkSocket(LinkConnector& connector, const LinkSpec& spec);
  ~LinkSocket();
  LinkSocket(const LinkSocket&) = delete;
  LinkSocket& operator=(const LinkSocket&) = delete;

  // For the link. None waits: false or zero means "later". The last two connect if they need to.
  absl::StatusOr<bool> Connect();
  absl::StatusOr<size_t> Send(std::span<iovec> parts);
  absl::StatusOr<size_t> Receive(std::span<std::byte> into);

  // For the cache, on any thread.
  static uint64_t OpenInProcess();  // Not counting those that are closing.
  LinkKey key() const { return key_; }
  uint64_t last_use() const { return last_use_.load(std::memory_order_relaxed); }
  std::optional<CloseRequest> BeginClose();
  void EndClose(uint32_t generation, bool closed);
  bool CloseIfDrained(const CloseRequest& theirs);

 private:
  enum class State : uint8_t { kClosed, kOpen, kClosing };

  // Holds the lock only if the socket is open.
  absl::StatusOr<std::unique_lock<SpinLock>> Use();
  void SetState(State state);
  void Close();

  LinkConnector& connector_;
  const LinkSpec spec_;
  const LinkKey key_;
  const uint32_t fork_generation_ = ForkGeneration();
  const std::atomic<uint64_t>&
      connections_;  // That the process has made: the clock of `last_use_`.
  std::atomic<uint64_t> last_use_{0};

  SpinLock lock_;
  State state_ = State::kClosed;
  Fd socket_;
  uint32_t generation_ = 0;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
};

}  // namespace hcclx::transport
