#include "transport/tcp/link_socket.h"

#include <poll.h>
#include <sys/socket.h>

#include "transport/net/congestion.h"

namespace hcclx::transport {
namespace {

struct SocketCounts {
  std::atomic<uint64_t> connections{0};
  std::atomic<uint64_t> open{0};
};

}  // namespace

LinkSocket::LinkSocket(LinkConnector& connector, const LinkSpec& spec)
    : connector_(connector),
      spec_(spec),
      key_(spec.communicator, spec.peer.rank, spec.traffic_class),
      connections_(ProcessWide<SocketCounts>().connections) {
  connector_.socket_cache().Add(*this);
}

LinkSocket::~LinkSocket() {
  if (fork_generation_ != ForkGeneration()) return;  // The cache's lock may be held for ever.
  connector_.socket_cache().Remove(*this);
  SetState(State::kClosed);
}

uint64_t LinkSocket::OpenInProcess() { return ProcessWide<SocketCounts>().open; }

void LinkSocket::SetState(State state) {
  if (state_ == State::kOpen) --ProcessWide<SocketCounts>().open;
  state_ = state;
  if (state_ == State::kOpen) ++ProcessWide<SocketCounts>().open;
}

absl::StatusOr<bool> LinkSocket::Connect() {
  std::unique_lock lock(lock_);
  if (state_ != State::kClosed) return true;
  HCCLX_ASSIGN_OR_RETURN(std::optional<LinkResources> link,
                         connector_.Poll(spec_, /*shared_bytes=*/0, generation_));
  if (!link) return false;
  socket_ = std::move(link->socket);
  RestoreBbrIfFar(socket_);
  SetState(State::kOpen);
  last_use_ = ++ProcessWide<SocketCounts>().connections;
  lock.unlock();
  connector_.socket_cache().Evict(spec_.communicator);
  return true;
}

absl::StatusOr<std::unique_lock<SpinLock>> LinkSocket::Use() {
  std::unique_lock lock(lock_);
  if (state_ == State::kClosed) [[unlikely]] {
    lock.unlock();
    HCCLX_RETURN_IF_ERROR(Connect().status());
    lock.lock();
  }
  last_use_.store(connections_.load(std::memory_order_relaxed), std::memory_order_relaxed);
  if (state_ != State::kOpen) lock.unlock();
  return lock;
}

absl::StatusOr<size_t> LinkSocket::Send(std::span<iovec> parts) {
  HCCLX_ASSIGN_OR_RETURN(const auto lock, Use());
  if (!lock) return 0;
  const msghdr message = {.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  const ssize_t result =
      parts.size() == 1 ? send(socket_.get(), parts[0].iov_base, parts[0].iov_len, MSG_NOSIGNAL)
                        : sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
  // A broken socket is always ready, and would keep the thread awake.
  if (result < 0 && !WouldBlock()) return SystemError("cannot send");
  const size_t bytes = std::max<ssize_t>(result, 0);
  sent_ += bytes;
  if (parts.size() == 1 && bytes < parts[0].iov_len) Backoff::WakeOn(socket_.get(), POLLOUT);
  return bytes;
}

absl::StatusOr<size_t> LinkSocket::Receive(std::span<std::byte> into) {
  HCCLX_ASSIGN_OR_RETURN(const auto lock, Use());
  if (!lock) return 0;
  const ssize_t got = recv(socket_.get(), into.data(), into.size(), 0);
  if (got > 0) {
    received_ += got;
    return got;
  }
  if (got == 0) return Error(HCCL_E_TCP_TRANSFER, "the connection was closed");
  if (!WouldBlock()) return SystemError("cannot receive");
  Backoff::WakeOn(socket_.get(), POLLIN);
  return 0;
}

std::optional<CloseRequest> LinkSocket::BeginClose() {
  const std::unique_lock lock(lock_, std::try_to_lock);
  if (!lock || state_ != State::kOpen) return std::nullopt;
  SetState(State::kClosing);
  return CloseRequest{key_, generation_, sent_, received_};
}

void LinkSocket::EndClose(uint32_t generation, bool closed) {
  const std::lock_guard lock(lock_);
  if (generation != generation_) return;  // Both ends asked at once.
  // A peer may have closed, connected again, sent and gone before its answer came.
  if (closed || connector_.GenerationOf(key_) > generation_) return Close();
  SetState(State::kOpen);
  last_use_ = connections_.load();
}

bool LinkSocket::CloseIfDrained(const CloseRequest& theirs) {
  // Waiting, since a repeated request must get the same answer.
  const std::lock_guard lock(lock_);
  if (received_ != theirs.sent) return false;
  if (generation_ > theirs.generation) return true;
  if (state_ == State::kClosed || generation_ < theirs.generation || sent_ != theirs.received)
    return false;
  Close();
  return true;
}

void LinkSocket::Close() {
  // Nothing is in flight, and TIME_WAIT would use up the ports of a job with many communicators.
  const linger reset = {.l_onoff = 1, .l_linger = 0};
  setsockopt(socket_.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
  socket_ = Fd();
  ++generation_;
  SetState(State::kClosed);
}

}  // namespace hcclx::transport
