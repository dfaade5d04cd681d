#include "transport/net/socket.h"

#include <linux/tcp.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <system_error>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"

namespace hcclx {
namespace {

// Sockets are made here and not by Asio, which cannot make them close-on-exec atomically.
constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

struct RawAddress {
  sockaddr_storage storage{};
  socklen_t length = sizeof(storage);

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
};

absl::StatusOr<std::vector<RawAddress>> LookUp(const std::string& host, uint16_t port, int flags) {
  const addrinfo hints = {.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    return Error(HCCL_E_TCP_CONNECT, "cannot resolve \"", host, "\": ", gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  std::vector<RawAddress> addresses;
  for (; found != nullptr; found = found->ai_next) {
    RawAddress& raw = addresses.emplace_back();
    raw.length = found->ai_addrlen;
    std::memcpy(&raw.storage, found->ai_addr, found->ai_addrlen);
  }
  return addresses;
}

absl::StatusOr<RawAddress> ToRaw(const Address& address) {
  if (address.local_name.empty()) {
    HCCLX_ASSIGN_OR_RETURN(const auto found, LookUp(address.ip, address.port, AI_NUMERICHOST));
    return found.front();
  }
  RawAddress raw;
  auto* local = reinterpret_cast<sockaddr_un*>(&raw.storage);
  local->sun_family = AF_UNIX;
  raw.length = offsetof(sockaddr_un, sun_path) + 1 +
               address.local_name.copy(local->sun_path + 1, sizeof(local->sun_path) - 1);
  return raw;
}

Address FromRaw(RawAddress raw) {
  std::array<char, NI_MAXHOST> ip{};
  std::array<char, NI_MAXSERV> port{};
  if (raw.storage.ss_family == AF_UNIX ||
      getnameinfo(raw.get(), raw.length, ip.data(), ip.size(), port.data(), port.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return {};
  }
  return {.ip = ip.data(), .port = static_cast<uint16_t>(std::stoi(port.data()))};
}

void Enable(const Fd& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.get(), level, option, &on, sizeof(on));
}

absl::StatusOr<Fd> NewSocket(const RawAddress& raw) {
  Fd fd(socket(raw.storage.ss_family, SOCK_STREAM | kSocketFlags, 0));
  if (!fd) return SystemError("cannot create a socket");
  if (raw.storage.ss_family != AF_UNIX) {
    // On dialers too, whose ports a later job may want to listen on. Accepted sockets inherit both.
    Enable(fd, SOL_SOCKET, SO_REUSEADDR);
    Enable(fd, IPPROTO_TCP, TCP_NODELAY);
  }
  return fd;
}

}  // namespace

std::string Address::ToString() const {
  if (!local_name.empty()) return absl::StrCat("@", local_name);
  return absl::StrContains(ip, ':') ? absl::StrCat("[", ip, "]:", port)
                                    : absl::StrCat(ip, ":", port);
}

std::string LocalNamePrefix() { return absl::StrCat("hcclx.", geteuid(), "."); }

absl::StatusOr<std::vector<std::string>> Resolve(const std::string& host) {
  HCCLX_ASSIGN_OR_RETURN(const auto found, LookUp(host, 0, 0));
  std::vector<std::string> ips(found.size());
  std::ranges::transform(found, ips.begin(), [](const RawAddress& raw) { return FromRaw(raw).ip; });
  return ips;
}

absl::StatusOr<Fd> Listen(const Address& address) {
  HCCLX_ASSIGN_OR_RETURN(RawAddress raw, ToRaw(address));
  HCCLX_ASSIGN_OR_RETURN(Fd fd, NewSocket(raw));
  if (bind(fd.get(), raw.get(), raw.length) == 0 && listen(fd.get(), SOMAXCONN) == 0) return fd;
  if (errno == EADDRINUSE) return Error(HCCL_E_AGAIN, address.ToString(), " is in use");
  if (errno == EADDRNOTAVAIL) {
    return Error(HCCL_E_UNAVAIL, address.ip, " is not an address of this host");
  }
  return SystemError(absl::StrCat("cannot listen on ", address.ToString()));
}

absl::StatusOr<Fd> ListenOnAny(const std::string& ip, std::span<const uint16_t> ports) {
  if (ports.empty()) return Listen({.ip = ip});
  for (const uint16_t port : ports) {
    absl::StatusOr<Fd> fd = Listen({.ip = ip, .port = port});
    if (HcclCodeOf(fd.status()) != HCCL_E_AGAIN) return fd;
  }
  return Error(HCCL_E_UNAVAIL, "all ", ports.size(), " allowed ports from ", ports.front(),
               " are in use on ", ip, "; widen HCCL_HOST_SOCKET_PORT_RANGE or set it to auto");
}

Fd Accept(const Fd& listener) {
  return Fd(accept4(listener.get(), nullptr, nullptr, kSocketFlags));
}

Address LocalAddressOf(const Fd& socket) {
  RawAddress raw;
  return getsockname(socket.get(), raw.get(), &raw.length) == 0 ? FromRaw(raw) : Address();
}

std::string PeerIpOf(const Fd& socket) {
  RawAddress raw;
  if (getpeername(socket.get(), raw.get(), &raw.length) != 0) return {};
  return std::string(absl::StripPrefix(FromRaw(raw).ip, "::ffff:"));
}

Duration RoundTripOf(const Fd& socket) {
  tcp_info info{};
  socklen_t length = sizeof(info);
  getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &length);
  // The minimum is all ones before the first sample, when the average is zero.
  return std::chrono::microseconds(std::min(info.tcpi_min_rtt, info.tcpi_rtt));
}

ucred PeerCredentials(const Fd& socket) {
  ucred peer = {.pid = 0, .uid = static_cast<uid_t>(-1)};
  socklen_t length = sizeof(peer);
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length);
  return peer;
}

bool PeerIsThisUser(const Fd& socket) { return PeerCredentials(socket).uid == geteuid(); }

bool WouldBlock() { return errno == EAGAIN || errno == EINTR; }

absl::StatusOr<Fd> Dialer::Poll() {
  HCCLX_ASSIGN_OR_RETURN(RawAddress raw, ToRaw(address_));
  if (!socket_) {
    HCCLX_ASSIGN_OR_RETURN(socket_, NewSocket(raw));
  }
  const auto failure = [&](int cause) {
    socket_ = Fd();
    return Error(cause == ECONNREFUSED ? HCCL_E_NOT_FOUND : HCCL_E_TCP_CONNECT,
                 "cannot connect to ", address_.ToString(), ": ",
                 std::generic_category().message(cause));
  };
  // Repeating connect() reports how the first one is getting on.
  if (connect(socket_.get(), raw.get(), raw.length) != 0 && errno != EISCONN) {
    if (WouldBlock() || errno == EINPROGRESS || errno == EALREADY) return Fd();
    return failure(errno);
  }
  if (!address_.local_name.empty()) {
    if (!PeerIsThisUser(socket_)) return failure(EACCES);
  } else if (LocalAddressOf(socket_).ToString() == address_.ToString()) {
    return failure(ECONNREFUSED);  // TCP lets a socket connect to itself on an ephemeral port.
  }
  if (send(socket_.get(), &hello_, sizeof(hello_), MSG_NOSIGNAL) != sizeof(hello_)) {
    return failure(errno);
  }
  return std::move(socket_);
}

}  // namespace hcclx
