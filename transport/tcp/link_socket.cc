#include "transport/tcp/link_socket.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>

#include "transport/net/congestion.h"
#include "transport/net/socket.h"

namespace hcclx::transport {
namespace {

// With more than this unread a socket stays open, so that it holds its sender back.
constexpr size_t kMostSetAside = 1 << 20;

struct SocketCounts {
  std::atomic<uint64_t> connections{0};
  std::atomic<uint64_t> open{0};
};

}  // namespace

LinkSocket::LinkSocket() : connections_(ProcessWide<SocketCounts>().connections) {}

LinkSocket::~LinkSocket() {
  if (!inherited()) SetState(State::kClosed);
}

uint64_t LinkSocket::OpenInProcess() { return ProcessWide<SocketCounts>().open; }

void LinkSocket::NoteUse() {
  last_use_.store(connections_.load(std::memory_order_relaxed), std::memory_order_relaxed);
}

void LinkSocket::SetState(State state) {
  if (state_.exchange(state) == State::kOpen) --ProcessWide<SocketCounts>().open;
  if (state == State::kOpen) ++ProcessWide<SocketCounts>().open;
}

absl::StatusOr<size_t> LinkSocket::Send(std::span<iovec> parts) {
  const std::lock_guard lock(lock_);
  NoteUse();
  if (state_ != State::kOpen) return 0;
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
  const std::lock_guard lock(lock_);
  NoteUse();
  if (!set_aside_.empty()) [[unlikely]] {
    const size_t bytes = std::min(into.size(), set_aside_.size() - set_aside_read_);
    std::copy_n(set_aside_.data() + set_aside_read_, bytes, into.data());
    set_aside_read_ += bytes;
    if (set_aside_read_ == set_aside_.size()) {
      set_aside_ = std::vector<std::byte>();
      set_aside_read_ = 0;
    }
    return bytes;
  }
  if (state_ != State::kOpen) return 0;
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

void LinkSocket::Adopt(uint32_t generation, Fd connection) {
  RestoreBbrIfFar(connection);
  const std::lock_guard lock(lock_);
  if (generation > generation_) Close();  // The peer's new call has overtaken its answer.
  socket_ = std::move(connection);
  SetState(State::kOpen);
  last_use_ = ++ProcessWide<SocketCounts>().connections;
}

void LinkSocket::SetAsideUnread() {
  const size_t held = set_aside_.size();
  int unread = 0;
  ioctl(socket_.get(), FIONREAD, &unread);
  if (unread == 0 || held + unread > kMostSetAside) return;
  set_aside_.resize(held + unread);
  const size_t got = std::max<ssize_t>(recv(socket_.get(), set_aside_.data() + held, unread, 0), 0);
  set_aside_.resize(held + got);
  received_ += got;
}

std::optional<CloseRequest> LinkSocket::BeginClose() {
  const std::unique_lock lock(lock_, std::try_to_lock);
  if (!lock || state_ != State::kOpen) return std::nullopt;
  SetAsideUnread();
  SetState(State::kClosing);
  return CloseRequest{generation_, ++attempts_, sent_, received_};
}

void LinkSocket::EndClose(uint32_t generation, bool closed) {
  const std::lock_guard lock(lock_);
  if (generation != generation_) return;
  if (closed) return Close();
  SetState(State::kOpen);
  NoteUse();
}

bool LinkSocket::CloseIfDrained(const CloseRequest& theirs) {
  const std::lock_guard lock(lock_);
  if (generation_ > theirs.generation) return true;
  if (theirs.attempt <= refused_attempt_) return false;
  if (state_ != State::kClosed && generation_ == theirs.generation && sent_ == theirs.received) {
    SetAsideUnread();
    if (received_ == theirs.sent) {
      Close();
      return true;
    }
  }
  refused_attempt_ = theirs.attempt;
  return false;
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
